"""What a back end can give a job beside cores and memory, and the settings for containers."""

import re
import sys
from typing import Literal

from msgspec import Struct

from batchyard.core import units

DEFAULT_IMAGE = "python:{}.{}-slim".format(*sys.version_info)


class Abilities(Struct, frozen=True):
    """A job that asks for anything else is refused before any starts."""

    engines: tuple[str, ...] = ()
    """The container engines that our runtime may use there, in the order to try them."""
    images: bool = False
    """Whether the provider runs images itself. Then every job has one, unless `bare`."""
    bare: bool = False
    """Whether such a provider can also run a script on the machine itself."""
    secrets: tuple[str, ...] = ()
    """Of "env", "file", "aws", "gcp" and "k8s"."""
    mounts: tuple[str, ...] = ()
    """Of "folder", "gs", "s3", "nfs" and "pvc"."""
    shares_files: bool = False
    """Whether jobs see the driver's files and variables, so that those can be checked first."""
    is_cluster: bool = False
    """Whether they do not, but share a file system with each other, to which files are sent."""
    is_here: bool = False
    """Whether they run on this very machine, so that its engines are theirs."""
    confines: bool = False
    """Whether the provider holds a job to its cores and memory."""
    ranks: bool = False
    """Whether a job may have several ranks."""
    nodes: bool = False
    """Whether a job may have several machines."""


class ContainerSettings(Struct, frozen=True, kw_only=True):
    """A back end's settings derive from these, or have those of the fields that suit it."""

    engine: Literal["auto", "docker", "podman", "apptainer"] = "auto"
    engine_args: str | tuple[str, ...] = ()
    """More arguments for the engine's `run` or `exec`. Text is split as a shell would."""
    ports: str | int | tuple[str | int, ...] = ()
    """To publish: PORT or HOST_PORT:PORT on loopback, or ADDRESS:HOST_PORT:PORT."""
    scratch_mount: str = ""
    """A path at which a job with an image gets an empty folder on disk to write in."""
    image_cache: str = ""
    """The folder for Apptainer's images. By default it is in the workdir."""
    environments: str = ""
    """The folder for conda environments. By default it is in the user's cache."""
    platform: Literal["", "linux-64", "linux-aarch64", "linux-ppc64le", "osx-64", "osx-arm64"] = ""
    """Of the machines that run jobs. By default the driver's, and "linux-64" in a cloud."""
    containers_only: bool = False
    """Run a job that has no image in the official one of the driver's Python."""
    memory_per_core: str | int | None = None
    """Raise a job's cores until it has at most this much memory for each."""
    round_cpu: bool = False
    """Round a job's cores up to a quarter, a half, or a power of two."""

    @classmethod
    def within(cls, settings: object) -> "ContainerSettings":
        """Raises ValueError with a finished cause."""
        if isinstance(settings, ContainerSettings):
            return settings
        names = [name for name in cls.__struct_fields__ if hasattr(settings, name)]
        return cls(**{name: getattr(settings, name) for name in names})

    def __post_init__(self) -> None:
        name = "memory_per_core"
        try:
            if self.memory_per_core is not None and not units.parse_size(self.memory_per_core):
                raise ValueError("must be above 0")
            name = "engine_args"
            self.engine_arguments()
            name = "ports"
            self.published()
            name = "scratch_mount"
            if not re.fullmatch(r"(/\w[\w.-]*)*", self.scratch_mount):
                raise ValueError('must be a plain absolute path, such as "/io"')
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def engine_arguments(self) -> list[str]:
        if not (self.engine_args and isinstance(self.engine_args, str)):
            return list(self.engine_args)
        import shlex

        return shlex.split(self.engine_args)

    def published(self) -> list[str]:
        """As the engines spell them.

        >>> ContainerSettings(ports=(8888, "80:8080", "0.0.0.0:53:53/udp")).published()
        ['127.0.0.1:8888:8888', '127.0.0.1:80:8080', '0.0.0.0:53:53/udp']
        """
        ports = []
        for port in self.ports if isinstance(self.ports, tuple) else str(self.ports).split():
            text, slash, protocol = str(port).partition("/")
            parts = text.rsplit(":", 2)
            address = parts.pop(0) if len(parts) == 3 else "127.0.0.1"
            is_valid = all(part.isdecimal() and 0 < int(part) < 65536 for part in parts)
            if not is_valid or protocol not in ("", "tcp", "udp"):
                raise ValueError(f'"{port}" is not PORT, HOST_PORT:PORT or ADDRESS:HOST_PORT:PORT')
            ports.append(f"{address}:{parts[0]}:{parts[-1]}{slash}{protocol}")
        return ports

    def granted_cpu(self, cpu: int, memory: int, most: int) -> int:
        """In thousandths. A job that fits in `most` as it asked still does.

        >>> settings = ContainerSettings(memory_per_core="4GiB", round_cpu=True)
        >>> settings.granted_cpu(1000, 9 << 30, 8000)
        4000
        """
        granted = cpu
        if self.memory_per_core:
            granted = max(cpu, -(-1000 * memory // units.parse_size(self.memory_per_core)))
        if self.round_cpu:
            granted = 250 << (-(-granted // 250) - 1).bit_length()
        return max(cpu, min(granted, most))
