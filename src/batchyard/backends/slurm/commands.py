"""Runs Slurm's commands, without the environment variables that would change what they do."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping
from functools import partial

from batchyard.backends.remote.call_log import logged
from batchyard.core.errors import BatchyardError, explained
from batchyard.runtime.base.errors import CheckIfArrived

_FAMILIES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_")
_KEPT = frozenset({
    "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE",
    "SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_CONSTRAINT", "SBATCH_RESERVATION",
    "SBATCH_WCKEY", "SBATCH_TIMELIMIT",
})  # fmt: skip
_OF_THIS_MACHINE = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_TIMEOUT = 300.0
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


def run(*command: str, stdin: str = "", stop_at: bytes = b"") -> tuple[int, str, str]:
    """The exit code, stdout and stderr. The command is ended when its stderr has `stop_at`."""
    # An argument such as --export=TOKEN=... may hold a secret, and so may what scontrol shows.
    arguments = " ".join(_ASSIGNMENT.sub(r"\1...", argument) for argument in command[1:])
    done: tuple[int, str, str] = logged(
        command[0],
        arguments,
        (),
        partial(_run, command, stdin, stop_at),
        lambda answer: answer[::2] if "show" in command else answer,
    )
    return done


def _run(command: tuple[str, ...], stdin: str, stop_at: bytes) -> tuple[int, str, str]:
    with tempfile.TemporaryFile() as script:
        script.write(os.fsencode(stdin))
        script.seek(0)
        try:
            process = subprocess.Popen(
                command,
                stdin=script,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment(os.environ),
                # Ctrl-C is for the driver, which needs the answer to cancel what was submitted.
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError) as error:
            raise BatchyardError(f"cannot run Slurm's command {explained(error)}") from None
    deadline = time.monotonic() + _TIMEOUT
    while True:
        try:
            stdout, stderr = process.communicate(timeout=0.2)
            return process.returncode, os.fsdecode(stdout), stderr.decode(errors="replace")
        except subprocess.TimeoutExpired as running:
            is_stopped = bool(stop_at) and stop_at in (running.stderr or b"")
            if is_stopped or time.monotonic() > deadline:
                with process:
                    os.killpg(process.pid, 9)
                if is_stopped:
                    return 1, "", (running.stderr or b"").decode(errors="replace")
                raise CheckIfArrived(f"{command[0]} was silent for {_TIMEOUT:g}s") from None
