"""The local back end: hands attempts to this run's worker, and watches those of earlier runs."""

import os
import resource
import sys
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from batchyard import runtime
from batchyard.backends.abilities import Abilities, ContainerSettings
from batchyard.backends.base import Backend, Context, Submission
from batchyard.core import units
from batchyard.core.errors import BatchyardError, InvalidInput, explained
from batchyard.core.pool import UNLIMITED, Capacity
from batchyard.journal.lock import Lock, live_owner
from batchyard.runtime.base import files
from batchyard.runtime.base.loop import Channel, take_lines
from batchyard.runtime.process.ulimits import LEAST_DESCRIPTORS
from batchyard.runtime.protocol import scheme_of, token_of

from . import resources
from .watch import Watch, worker_name

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Outcome, Start

_BACKLOG = 512
_WATCH_INTERVAL = 0.1
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode
_BOOT = (
    "import sys; sys.path.append(sys.argv.pop()); import batchyard.runtime.worker as w; w.main()"
)


def _parse_prefix(url: str) -> None:
    if scheme_of(url) not in ("s3", "gs") or not url[5:6].isalnum():
        raise ValueError(f'"{url}" is not a place in a bucket, such as s3://name/work')


class LocalSettings(ContainerSettings, frozen=True):
    """The settings of a local target."""

    cpu: str | float | None = None
    """The cores to use. By default, all that this process may."""
    memory: str | int | None = None
    """The memory to share out. By default, all that this process may use."""
    max_memory: str | int | None = None
    """The ceiling for doubling a job's memory after a memory kill."""
    grace: str | float = "5s"
    """The time between TERM and KILL."""
    workdir: str | None = None
    """A bucket prefix for `Temp` outputs, checkpoints and copies of logs."""
    checkpoint_interval: str | float | None = None
    """How often a checkpoint is synced to the workdir. By default, every minute."""

    def __post_init__(self) -> None:
        super().__post_init__()
        parsers: dict[str, Any] = {"cpu": units.parse_thousandths, "grace": units.parse_duration}
        parsers |= {"workdir": _parse_prefix, "checkpoint_interval": units.parse_duration}
        for name in ("memory", "max_memory", *parsers):
            try:
                if (value := getattr(self, name)) is not None:
                    parsers.get(name, units.parse_size)(value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None


class LocalBackend(Backend):
    """Sends attempts over a socket to one worker process, which it starts when first needed."""

    Settings = LocalSettings
    abilities = Abilities(
        engines=("docker", "podman", "apptainer"),
        secrets=("env", "file", "aws", "gcp"),
        mounts=("folder", "gs", "s3", "nfs"),
        shares_files=True,
        is_here=True,
        ranks=True,
    )

    def __init__(self, settings: LocalSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._folder = f"{context.layout.workdir}/local"
        self._grace = units.parse_duration(settings.grace)
        cpu = units.parse_thousandths(settings.cpu) if settings.cpu else resources.usable_cpu()
        memory = units.parse_size(settings.memory) if settings.memory else resources.usable_memory()
        self._limits = {
            "cpu": max(cpu, 1000 * (context.parallel or 0)),
            "memory": memory,
            # Jobs that ask for a tiny part of a core must not become thousands of processes.
            "jobs": context.parallel or max(cpu // 50, 1),
        }
        self._channel: Channel | None = None
        self._worker = ""
        self._process: Any = None
        self._sent: set[str] = set()
        self._reports: list[Start | Outcome] = []
        self._watches: list[Watch] = []
        self._watched = 0.0

    def capacity(self, needs_gpus: bool) -> Capacity:
        ceiling = self.settings.max_memory
        return Capacity(
            **self._limits,
            gpus=resources.usable_gpus() if needs_gpus else (),
            backlog=_BACKLOG,
            most_memory=units.parse_size(ceiling) if ceiling else UNLIMITED,
        )

    def check(self) -> list[tuple[bool, str]]:
        import shutil

        room = self.capacity(needs_gpus=True)
        cores = units.counted(room.cpu / 1000, "core")
        gpus = units.counted(len(room.gpus or ()), "GPU")
        bash = shutil.which("bash")
        engines = ", ".join(filter(shutil.which, self.abilities.engines)) or "none"
        return [
            (True, f"{cores}, {units.format_size(room.memory)} of memory and {gpus}"),
            (bool(bash), f"bash is {bash}" if bash else "bash is not on PATH"),
            (True, f"container engines on PATH: {engines}"),
        ]

    def warm_up(self) -> None:
        if self._channel is None:
            if 0 <= (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < LEAST_DESCRIPTORS:
                raise InvalidInput(
                    f"a process may open only {most} files here (ulimit -Hn), "
                    f"and running jobs takes {LEAST_DESCRIPTORS}"
                )
            try:
                self._start_worker()
            except OSError as error:
                raise BatchyardError(f"cannot start a worker: {explained(error)}") from None

    def _start_worker(self) -> None:
        import subprocess
        from _socket import socketpair

        context = self.context
        self._worker = f"{self._folder}/{context.token}/{os.urandom(3).hex()}"
        os.makedirs(self._worker)
        # Locked before the worker exists, so that there is no instant at which it looks dead.
        alive = Lock(f"{self._worker}/alive", "the worker", context.token)
        ours, theirs = socketpair()
        orders = {
            "folder": self._worker,
            "name": worker_name(self._worker),
            "alive": alive.descriptor,
            "socket": theirs.fileno(),
            "outlives_driver": context.durable,
            "limits": self._limits | {"grace": self._grace},
        }
        home = os.path.dirname(os.path.dirname(runtime.__path__[0]))
        try:
            with open(f"{self._worker}/errors", "wb") as errors:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _BOOT, _encode(orders), home],
                    stdin=subprocess.DEVNULL,
                    stdout=errors,
                    stderr=errors,
                    pass_fds=(alive.descriptor, theirs.fileno()),
                    start_new_session=True,
                    cwd="/",
                )
        finally:
            alive.leave_to_child()
            theirs.close()
        self._channel = Channel(context.loop, ours.detach(), self._receive, self._worker_died)
        _connected.add(self._channel)

    def _receive(self, buffer: bytearray) -> None:
        for line in take_lines(buffer):
            report = _decode(line)
            if "status" in report:
                self._sent.discard(report["key"])
            self._reports.append(report)

    def _worker_died(self) -> None:
        self._process.wait()
        self._watches.append(Watch([self._worker], self._sent, self._grace, read_only=False))
        _connected.discard(self._channel)
        self._channel, self._sent = None, set()

    def submit(self, submissions: Sequence[Submission]) -> None:
        self.warm_up()
        assert self._channel
        attempts = [submission.attempt for submission in submissions]
        self._sent.update([attempt["key"] for attempt in attempts])
        self._channel.send(_encode({"submit": attempts}) + b"\n")

    def cancel(self, keys: Collection[str], force: bool = False) -> None:
        if self._channel and (ours := [key for key in keys if key in self._sent]):
            self._channel.send(_encode({"cancel": ours, "force": force}) + b"\n")
        for watch in self._watches:
            watch.cancel(keys, force)

    def withdraw(self, keys: Collection[str]) -> None:
        if self._channel:
            self._channel.send(_encode({"withdraw": list(keys)}) + b"\n")

    def _workers_of(self, token: str) -> list[str]:
        try:
            return [
                f"{self._folder}/{token}/{name}" for name in os.listdir(f"{self._folder}/{token}")
            ]
        except FileNotFoundError:
            return []

    def find(self, keys: Collection[str]) -> None:
        by_run: dict[str, list[str]] = {}
        for key in keys:
            by_run.setdefault(token_of(key), []).append(key)
        for token, ours in by_run.items():
            workers = self._workers_of(token)
            self._watches.append(Watch(workers, ours, self._grace, self.context.read_only))
        self._watched = 0.0

    def poll(self) -> "list[Start | Outcome]":
        reports, self._reports = self._reports, []
        if self._watches and time.monotonic() >= self._watched + _WATCH_INTERVAL:
            self._watched = time.monotonic()
            for watch in self._watches:
                reports += watch.poll()
            self._watches = [watch for watch in self._watches if watch.keys]
        return reports

    def close(self, open_keys: Collection[str] | None) -> None:
        if self._channel:
            _connected.discard(self._channel)
            self._channel.close()
            if not self._sent:
                self._process.wait()
        if open_keys is None or not os.path.isdir(self._folder):
            return
        needed = {token_of(key) for key in open_keys}
        for token in set(os.listdir(self._folder)) - needed:
            if not any(live_owner(f"{worker}/alive") for worker in self._workers_of(token)):
                files.remove(f"{self._folder}/{token}")


_connected: set[Channel | None] = set()


def _disconnect_in_child() -> None:
    # A fork of the user's program must not hide the driver's death from its worker.
    while _connected:
        if channel := _connected.pop():
            channel.close()


os.register_at_fork(after_in_child=_disconnect_in_child)
