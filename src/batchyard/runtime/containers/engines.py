"""What differs between Docker, Podman and Apptainer: finding one, pulling, and the command line."""

from __future__ import annotations

import json
import os
import re
from shutil import which

from ..base import files
from ..base.errors import FailAttempt
from ..protocol import is_url
from ..setup.order import digest_of, output_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..protocol.records import Attempt, Provisions
    from ..setup.order import Order
    from .binds import Binds

ENGINES = ("docker", "podman", "apptainer")
"""In the order in which they are tried."""
_SOURCES = ("oras:", "library:", "shub:", "docker-archive:", "docker-daemon:", "oci-archive:")
_OLDEST = {"apptainer": (1, 1), "singularity": (3, 10), "podman": (4, 0), "docker": (20, 10)}
"""These brought `--no-eval`, `rm --time` and `run --pull`."""
_LEAST_MEMORY = 6 << 20
_PATIENCE = 60.0


def program_of(engine: str) -> str | None:
    return which(engine) or (which("singularity") if engine == "apptainer" else None)


def is_file_image(image: str) -> bool:
    """Whether it names a SIF file or a sandbox folder, and not a registry's image."""
    return not is_url(image) and (image.startswith(("/", ".", "~")) or image.endswith(".sif"))


def engines_for(image: str) -> tuple[str, ...]:
    """Those that can run it."""
    source = image.partition("/")[0]
    is_apptainers = is_file_image(image) or source in _SOURCES or image.startswith(_SOURCES[3:])
    return ("apptainer",) if is_apptainers else ENGINES


def qualified(image: str) -> str:
    """The name that Docker means by it, which Podman would otherwise ask about.

    >>> qualified("ubuntu:24.04"), qualified("quay.io/biocontainers/bwa")
    ('docker.io/library/ubuntu:24.04', 'quay.io/biocontainers/bwa')
    """
    head, slash, _ = image.partition("/")
    if not slash:
        return f"docker.io/library/{image}"
    return image if "." in head or ":" in head or head == "localhost" else f"docker.io/{image}"


def _require_recent(program: str) -> None:
    """An older engine would refuse one of our flags, in words that do not name the cause."""
    printed = output_of([program, "--version"], f"{program} does not answer", _PATIENCE)
    found = re.search(r"(\w+)\S* version (\d+)\.(\d+)", printed.lower())
    if found and (int(found[2]), int(found[3])) < (least := _OLDEST.get(found[1], (0, 0))):
        cause = f"{found[1]} {found[2]}.{found[3]} is too old"
        raise FailAttempt("setup", f"{cause}; batchyard needs {least[0]}.{least[1]} or later")


def examine(engine: str) -> dict[str, Any]:
    """What an engine can do here. Raises `FailAttempt` if it does not work."""
    if not (program := program_of(engine)):
        raise FailAttempt("setup", f"{engine} is not on PATH")
    facts: dict[str, Any] = {"name": engine, "program": program, "enforces": []}
    _require_recent(program)
    if engine == "apptainer":
        return facts
    command = [program, "info", "--format", "{{json .}}"]
    info = json.loads(output_of(command, f"{engine} does not answer", _PATIENCE))
    if errors := info.get("ServerErrors"):
        raise FailAttempt("setup", f"{engine} does not answer: {errors[0]}")
    if host := info.get("host"):  # Podman, perhaps under Docker's name
        rootless = host["security"]["rootless"]
        can = [] if rootless and host["cgroupVersion"] == "v1" else host["cgroupControllers"]
        return facts | {
            "name": "podman",
            "rootless": rootless,
            "cpus": host["cpus"],
            "enforces": can,
        }
    can = ["cpu"] * bool(info["CpuCfsQuota"]) + ["memory"] * bool(info["MemoryLimit"])
    rootless = "name=rootless" in (info.get("SecurityOptions") or ())
    return facts | {"rootless": rootless, "cpus": info["NCPU"], "enforces": can}


def first_working(candidates: list[str]) -> dict[str, Any]:
    causes = []
    for engine in candidates:
        try:
            return examine(engine)
        except FailAttempt as refusal:
            causes.append(refusal.message)
        except (ValueError, KeyError) as error:
            causes.append(f"cannot read what `{engine} info` says: {error!r}")
    raise FailAttempt("setup", f"no container engine works here: {'; '.join(causes)}")


def _bind_field(name: str, path: str) -> str:
    return '"{}={}"'.format(name, path.replace('"', '""'))


def _bind(source: str, path: str, writable: bool) -> str:
    fields = ["type=bind", _bind_field("source", source), _bind_field("destination", path)]
    return "--mount=" + ",".join(fields + ["readonly"] * (not writable))


class Engine:
    """Docker or Podman."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self.name: str = facts["name"]
        self.program: str = facts["program"]
        self.enforces: list[str] = facts["enforces"]
        self._facts = facts

    def fetch(self, order: Order) -> str:
        """Pull the attempt's image unless it is here, and return what to run."""
        image = order.provisions["image"].removeprefix("docker://")

        def identify(name: str) -> str:
            command = [self.program, "image", "inspect", "--format", "{{.Id}}", name]
            return output_of(command, f'cannot find its image "{image}"').strip()

        def make() -> str:
            try:
                return identify(image)
            except FailAttempt:
                name = qualified(image) if self.name == "podman" else image
            output_of([self.program, "pull", "--quiet", name], f'cannot pull its image "{image}"')
            return identify(name)

        return str(order.once(f"{self.name} {image}", make))

    def removal(self, name: str) -> list[str]:
        """The command that ends and removes a container, if the engine keeps any."""
        return [self.program, "rm", "--force", *["--time=0"] * (self.name == "podman"), name]

    def visible_devices(self, devices: list[str]) -> list[str]:
        """What the granted GPUs are called inside."""
        return [str(number) for number in range(len(devices))]

    def command(
        self, attempt: Attempt, image: str, name: str, box: str, binds: Binds, entry: list[str]
    ) -> list[str]:
        provisions = attempt["provisions"]
        words = [self.program, "run", "--rm", "--interactive", f"--name={name}", "--pull=never"]
        # The job's output is in its own logs. An engine's copy would not be redacted.
        words += ["--label=batchyard", "--log-driver=none", "--no-healthcheck"]
        # SELinux would refuse every bind, unless the user's files were relabelled.
        words += ["--security-opt=label=disable", f"--workdir={box}/home"]
        if self._facts["rootless"]:
            words.append("--user=0:0")  # That is the user, outside.
        else:
            words.append(f"--user={os.getuid()}:{os.getgid()}")
            words += [f"--group-add={group}" for group in os.getgroups()]
        if "cpu" in self.enforces:
            words.append(f"--cpus={min(max(attempt['cpu'], 10) / 1000, self._facts['cpus']):g}")
        if "memory" in self.enforces and "memory" in attempt:
            memory = max(attempt["memory"], _LEAST_MEMORY)
            words += [f"--memory={memory}", f"--memory-swap={memory}", f"--shm-size={memory}"]
        words += self._gpus(attempt.get("devices", []))
        words += [f"--publish={port}" for port in provisions.get("ports", ())]
        for source, path, writable in binds:
            if self.name == "docker" and ":" not in source + path:
                # Podman's service, which Docker's client may talk to, misreads quotes in --mount.
                words.append(f"--volume={source}:{path}:{'rw' if writable else 'ro'}")
            else:
                words.append(_bind(source, path, writable))
        words += provisions.get("engine_args", ())
        return [*words, f"--entrypoint={entry[0]}", image, *entry[1:]]

    def _gpus(self, devices: list[str]) -> list[str]:
        if not devices:
            # CUDA's images ask for all of them, and get them where NVIDIA's runtime is the default.
            return ["--env=NVIDIA_VISIBLE_DEVICES=void"]
        if self.name == "podman":
            return [f"--device=nvidia.com/gpu={device}" for device in devices]
        return [f'--gpus="device={",".join(devices)}"']


def sif_of(provisions: Provisions) -> tuple[str, str]:
    """What Apptainer pulls for an image in a registry, and the file that it makes of it."""
    image = provisions["image"]
    has_source = image.startswith("docker://") or engines_for(image) != ENGINES
    source = image if has_source else f"docker://{image}"
    return source, f"{provisions['images']}/{digest_of(source)}-{os.uname().machine}.sif"


class Apptainer(Engine):
    def fetch(self, order: Order) -> str:
        image = order.provisions["image"]
        if is_file_image(image):
            if not os.path.exists(image):
                raise FailAttempt("setup", f'its image "{image}" does not exist where the job runs')
            return image
        source, path = sif_of(order.provisions)

        def make() -> None:
            if not os.path.exists(path):
                partial = f"{path}.{os.urandom(4).hex()}"
                order.undo.note("remove", partial)
                # It unpacks the image first, and leaves that behind when it is killed.
                parent = os.environ.get("APPTAINER_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
                temporary = f"{parent}/batchyard-pull-{os.urandom(8).hex()}"
                order.undo.note("remove", temporary)
                os.makedirs(temporary, 0o700)
                command = [self.program, "--silent", "pull", partial, source]
                environment = os.environ | {"APPTAINER_TMPDIR": temporary}
                output_of(command, f'cannot pull its image "{image}"', env=environment)
                os.replace(partial, path)
                files.remove(temporary)

        if not os.path.exists(path):
            order.once(path, make, shared=path)
        return path

    def removal(self, name: str) -> list[str]:
        return []

    def visible_devices(self, devices: list[str]) -> list[str]:
        return devices

    def command(
        self, attempt: Attempt, image: str, name: str, box: str, binds: Binds, entry: list[str]
    ) -> list[str]:
        words = [self.program, "--silent", "exec", "--containall", "--no-init", "--no-eval"]
        # Without a work folder, /tmp and the home folder would be a few megabytes of memory.
        words += [f"--workdir={box}", f"--pwd={box}"]
        words += ["--nv"] * bool(attempt.get("devices"))
        words += [_bind(*bind) for bind in binds]
        return [*words, *attempt["provisions"].get("engine_args", ()), image, *entry]


def engine_for(order: Order) -> Engine:
    candidates = order.provisions["engines"]
    facts = order.once(f"engine {candidates}", lambda: first_working(candidates))
    return Apptainer(facts) if facts["name"] == "apptainer" else Engine(facts)
