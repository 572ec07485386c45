"""What `fleet` remembers between commands, and the locks that let several run at once.

A launch is written here before it is sent, so that whoever comes next can finish it.
"""

import fcntl
import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from batchyard.core.errors import InvalidInput
from batchyard.fleet.ec2 import Instance

VERSION = 1

Stored = TypeVar("Stored")


class Part(msgspec.Struct):
    """One request to EC2. It is sent again unchanged, so `count` stays when `nodes` shrinks."""

    resource: str
    token: str
    count: int
    nodes: list[str]


class Intent(msgspec.Struct):
    """Launches that are under way: all of one job's, or one for nodes that stand alone."""

    owner: str
    jobs: dict[str, list[str]]  # the nodes that each waits for
    all_or_nothing: bool
    parts: list[Part]

    @property
    def nodes(self) -> list[str]:
        return [node for part in self.parts for node in part.nodes]

    @property
    def label(self) -> str:
        return job_label(self.jobs)


def job_list(jobs: Collection[str]) -> str:
    return ",".join(list(jobs)[:20]) + (",..." if len(jobs) > 20 else "")


def job_label(jobs: Collection[str]) -> str:
    """The start of a log line about these jobs."""
    return f"job={job_list(jobs)} " if jobs else ""


class Backing(msgspec.Struct):
    """The instance behind a node."""

    instance: Instance
    since: float
    label: str = ""
    booted: bool = False


class Health(msgspec.Struct):
    """How a resource fares. It is held while it is `stopped`, or until `rests_until`."""

    reason: str = ""
    rests_until: float = 0
    stopped: bool = False
    boot_failures: int = 0
    last_good_launch: float = 0

    def held(self, now: float) -> bool:
        return self.stopped or now < self.rests_until


class State(msgspec.Struct):
    version: int = VERSION
    intents: dict[str, Intent] = {}
    backings: dict[str, Backing] = {}
    health: dict[str, Health] = {}

    def health_of(self, resource: str) -> Health:
        return self.health.setdefault(resource, Health())

    def launching(self) -> dict[str, Intent]:
        return {node: intent for intent in self.intents.values() for node in intent.nodes}

    def accounts_for(self) -> set[str]:
        """The ids of instances that back a node, and the tokens of launches under way."""
        tokens = {part.token for intent in self.intents.values() for part in intent.parts}
        return tokens | {backing.instance.id for backing in self.backings.values()}

    def abandon(self, nodes: set[str]) -> None:
        """Make launches under way give back what they get for these nodes."""
        for intent in self.intents.values():
            for part in intent.parts:
                part.nodes = [node for node in part.nodes if node not in nodes]


class Store:
    """The state in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / "state.json"

    def read(self) -> State:
        if not self._file.exists():
            return State()
        return read_versioned(self._file, State, "remove it, and reconcile will rebuild it")

    @contextmanager
    def change(self) -> Iterator[State]:
        """The state, locked and then saved. Never wait for EC2 in here."""
        with _lock_file(self._folder / "lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = self.read()
            before = msgspec.json.encode(state)
            yield state
            if (after := msgspec.json.encode(state)) != before:
                write_atomically(self._file, after)

    @contextmanager
    def owner(self) -> Iterator[str]:
        """A name for intents, which `is_alive` until the block or the process ends."""
        name = uuid.uuid4().hex
        path = self._folder / f"owner-{name}"
        with _lock_file(path) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield name
            finally:
                path.unlink(missing_ok=True)

    def is_alive(self, owner: str) -> bool:
        path = self._folder / f"owner-{owner}"
        with _lock_file(path) as lock:
            if not _try_lock(lock):
                return True
        path.unlink(missing_ok=True)
        return False


class Token:
    """A client token that outlives a crash: `unfinished` ones are taken up before new are made."""

    def __init__(self, path: Path, unfinished: bool) -> None:
        self.value, self.unfinished, self._path = path.name, unfinished, path

    def finish(self) -> None:
        self._path.unlink(missing_ok=True)


@contextmanager
def lasting_token(folder: Path) -> Iterator[Token]:
    """A token for the request that `folder` stands for."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInput(f"{folder}: {error.strerror}; give --token instead") from None
    for path in sorted(folder.iterdir()):
        with _lock_file(path, create=False) as lock:
            if lock >= 0 and _try_lock(lock) and path.exists():
                yield Token(path, unfinished=True)
                return
    # Locked before it can be seen, or a like command could take it for an unfinished one.
    draft = folder.with_name(uuid.uuid4().hex)
    with _lock_file(draft) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Token(draft.rename(folder / draft.name), unfinished=False)


class _Versioned(msgspec.Struct):
    version: int


def read_versioned(path: Path, kind: type[Stored], remedy: str) -> Stored:
    try:
        content = path.read_bytes()
        if msgspec.json.decode(content, type=_Versioned).version > VERSION:
            raise InvalidInput(f"{path}: was written by a newer batchyard; upgrade this one")
        return msgspec.json.decode(content, type=kind)
    except OSError as error:
        raise _unusable(path, error) from None
    except msgspec.DecodeError as error:
        raise InvalidInput(f"{path}: is damaged ({error}); {remedy}") from None


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            _give_to_folders_owner(file.fileno(), path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise _unusable(path, error) from None


@contextmanager
def _lock_file(path: Path, *, create: bool = True) -> Iterator[int]:
    try:
        lock = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0), 0o600)
    except OSError as error:
        if create:
            raise _unusable(path, error) from None
        yield -1
        return
    try:
        _give_to_folders_owner(lock, path)
        yield lock
    finally:
        os.close(lock)


def _try_lock(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _give_to_folders_owner(descriptor: int, path: Path) -> None:
    """A command run by root must not leave files that Slurm's own user cannot open."""
    if os.geteuid() == 0:
        folder = path.parent.stat()
        os.fchown(descriptor, folder.st_uid, folder.st_gid)


def _unusable(path: Path, error: OSError) -> InvalidInput:
    hint = "; run this as the folder's owner" if isinstance(error, PermissionError) else ""
    return InvalidInput(f"{path}: {error.strerror}{hint}")
