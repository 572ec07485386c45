"""The settings of a Slurm target."""

import re
import shlex
from typing import ClassVar

from batchyard.backends.remote.provider import RemoteSettings
from batchyard.core.text import checked

_OURS = {
    ("--array", "-a"): "arrays are made automatically",
    ("--chdir", "-D"): "use the option cwd",
    ("--clusters", "-M"): "use the setting cluster",
    ("--wait", "-W"): "the driver does the waiting",
    ("--wrap", "--wrap"): "the script is the job's",
    ("--test-only", "--test-only"): "use --dry-run --show-requests",
    ("--quiet", "-Q"): "it hides the job's id",
    ("--help", "-h"): "nothing would be submitted",
    ("--usage", "--usage"): "nothing would be submitted",
    ("--version", "-V"): "nothing would be submitted",
}


class SlurmSettings(RemoteSettings, frozen=True):
    """The settings of a Slurm target. docs/targets/slurm.md describes each."""

    partition: str | int = ""
    account: str | int = ""
    qos: str | int = ""
    constraint: str | int = ""
    gpu_type: str | int = ""
    sbatch: str | tuple[str, ...] = ()
    """More arguments for sbatch. Text is split as a shell would, and nothing in it is expanded."""
    setup: str | tuple[str, ...] = ()
    """Shell lines that run on the node before the job."""
    scratch: str = ""
    """A folder on the node's own disk, for scratch folders. Variables are expanded on the node."""
    cluster: str = ""
    """One of several clusters that share an accounting database."""
    workdir: str = ""
    """A shared folder for the batches' workdirs. Variables are expanded by the driver."""
    host: str = ""
    """The login node, as `ssh` takes it, for a driver that is not on the cluster."""
    ssh: str | tuple[str, ...] = ()
    """More arguments for ssh. Text is split as a shell would."""
    python: str = ""
    """With `host`: the cluster's Python. By default it is python3."""

    OF_THE_TARGET: ClassVar[tuple[str, ...]] = (
        *RemoteSettings.OF_THE_TARGET,
        *("cluster", "workdir", "host", "ssh", "python"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.__struct_fields__:
            value = getattr(self, name)
            try:
                for text in value if isinstance(value, tuple) else (value,):
                    checked(str(text))
                if name == "sbatch":
                    _vet(self.extra_arguments)
                if name == "ssh" and isinstance(value, str):
                    shlex.split(value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        if "://" in self.workdir:
            raise ValueError("workdir: must be a folder that the nodes share, not a URL")
        if self.scratch and not self.scratch.startswith(("/", "$")):
            raise ValueError('scratch: must be an absolute path, or a variable such as "$TMPDIR"')
        self._vet_host()

    def _vet_host(self) -> None:
        if not self.host:
            for name in ("ssh", "python"):
                if getattr(self, name):
                    raise ValueError(f"{name}: has a meaning only with the setting host")
        elif not re.fullmatch(r"\w[\w.@:%+/\[\]-]*", self.host):
            raise ValueError(
                'host: must be like "me@login.example.edu", or a name in ~/.ssh/config; '
                "arguments go in the setting ssh"
            )
        elif not self.workdir.startswith("/") or "$" in self.workdir or not self.workdir.strip("/"):
            raise ValueError(
                f"workdir: must be the full path of a folder on {self.host} that its nodes "
                'share, with no variable in it, such as "/scratch/me/batchyard"'
            )

    @property
    def extra_arguments(self) -> list[str]:
        return shlex.split(self.sbatch) if isinstance(self.sbatch, str) else list(self.sbatch)

    @property
    def setup_lines(self) -> str:
        return self.setup if isinstance(self.setup, str) else "\n".join(self.setup)


def _vet(arguments: list[str]) -> None:
    may_be_value = False
    for argument in arguments:
        if not argument.startswith("-") and not may_be_value:
            raise ValueError(f'"{argument}" is no option; sbatch would take it for the script')
        may_be_value = argument.startswith("-") and "=" not in argument
        for (long, short), instead in _OURS.items():
            # sbatch takes the beginning of an option for the whole.
            name = argument.partition("=")[0]
            if (len(name) > 2 and long.startswith(name)) or argument[:2] == short:
                raise ValueError(f"{long} cannot be given: {instead}")
