"""Runs Slurm's commands, without the environment variables that would change what they do."""

import os
import re
from collections.abc import Callable, Mapping, Sequence

from batchyard.backends.remote.call_log import logged
from batchyard.core.errors import BatchyardError, explained
from batchyard.runtime.base.errors import CheckIfArrived
from batchyard.runtime.process import commands

Done = tuple[int, str, str]
"""The exit code, stdout and stderr."""

_FAMILIES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_")
_KEPT = frozenset({
    "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE",
    "SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_CONSTRAINT", "SBATCH_RESERVATION",
    "SBATCH_WCKEY", "SBATCH_TIMELIMIT",
})  # fmt: skip
_OF_THIS_MACHINE = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_ASSIGNMENT = re.compile(r"^((?:--[\w-]+=)?+[^=]*=).*", re.DOTALL)


def environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """The commands' environment. A driver that is a Slurm job must not pass on its allocation.

    >>> environment({"SLURM_JOB_ID": "7", "SLURM_MEM_PER_CPU": "9", "SBATCH_ACCOUNT": "lab"})
    {'SBATCH_ACCOUNT': 'lab', 'SLURM_BITSTR_LEN': '0'}
    """
    dropped = (*_OF_THIS_MACHINE, "TMPDIR") if "SLURM_JOB_ID" in inherited else _OF_THIS_MACHINE
    kept = {
        name: text
        for name, text in inherited.items()
        if name in _KEPT or not (name.startswith(_FAMILIES) or name in dropped)
    }
    # Without this, a long list of array indexes is cut short.
    return kept | {"SLURM_BITSTR_LEN": "0"}


def start(command: Sequence[str], stdin: str, stop_at: bytes) -> Done:
    """Run a command on this machine."""
    return commands.run(command, stdin, stop_at, environment(os.environ))


def run(
    *command: str,
    stdin: str = "",
    stop_at: bytes = b"",
    start: Callable[[Sequence[str], str, bytes], Done] = start,
) -> Done:
    """The command is ended when its stderr has `stop_at`."""

    def attempt() -> Done:
        try:
            return start(command, stdin, stop_at)
        except (FileNotFoundError, PermissionError) as error:
            raise BatchyardError(f"cannot run Slurm's command {explained(error)}") from None
        except TimeoutError as error:
            raise CheckIfArrived(str(error)) from None

    # An argument such as --export=TOKEN=... may hold a secret, and so may what scontrol shows.
    arguments = " ".join(_ASSIGNMENT.sub(r"\1...", argument) for argument in command[1:])
    done: Done = logged(
        command[0],
        arguments,
        (),
        attempt,
        lambda answer: answer[::2] if "show" in command else answer,
    )
    return done
