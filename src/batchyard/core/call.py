"""A serialized Python call. The `snapshot` package makes these, and `runtime.pickles.loading` opens them."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Protocol

from msgspec import Struct

NO_PARTS: dict[str, int] = {}
"""The `parts` of a call whose arguments need no checksums of their own."""
DOCSTRINGS = "a docstring"
"""The part of the fingerprint of a call whose code reads docstrings."""
Roots = frozenset[tuple[str, tuple[str, ...]]]
"""Names in the user's modules: each a module, and a name in it with the attributes taken."""
Keys = tuple[object, ...]
"""The subscripts that lead from a job's result to a part of it."""


def spelt(keys: Keys) -> str:
    """
    >>> spelt(("train", 0))
    "['train'][0]"
    """
    return "".join(f"[{key!r}]" for key in keys)


class Chunked(Protocol):
    """Bytes that are too many to hold in memory."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[bytes]: ...
    def __contains__(self, text: bytes, /) -> bool: ...


class Blob(Struct, frozen=True, gc=False):
    """Bytes that many jobs may share, stored once under the SHA-256 of `data`."""

    key: str
    data: bytes | Chunked

    def chunks(self) -> Iterable[bytes]:
        return [self.data] if isinstance(self.data, bytes) else self.data


class Function(Struct, frozen=True):
    """A callable with the user code that it reaches. Jobs that call the same one share this."""

    label: str
    """Its short name, for default job names and messages."""
    identity: str
    """A key that tells it from other callables. A named function keeps it when edited."""
    digest: str
    parts: dict[str, str]
    """The digest of each helper and constant behind `digest`, to say which one changed."""
    blob: Blob
    shared: tuple[Blob, ...] = ()
    unstable: str | None = None
    """Why it cannot be hashed stably, which turns reuse off."""


class Need(Struct, frozen=True, gc=False):
    """Another job's return value among the arguments."""

    job: int
    listed: bool
    """Whether it appears only in lists and dicts, from which a failed job is left out."""
    behind: tuple[str, ...] = ()
    """Digests of the user's code that the result may lead to, by what `code_in` says of it."""
    keys: Keys = ()


class Call(Struct, frozen=True, gc=False):
    """A function and its arguments, as they were when the job was added."""

    function: Function
    arguments: bytes
    digest: str
    """Of the arguments. A `Need` counts by its place in `needs`, not by which job it is."""
    needs: tuple[Need, ...] = ()
    shared: tuple[Blob, ...] = ()
    unstable: str | None = None
    parts: dict[str, int] | None = None
    """A checksum for each argument, to say which one changed. Plain ones are left for later."""
    extra: dict[str, str] | None = None
    """More parts for its fingerprint."""
    roots: Roots = frozenset()
    """The names that it reaches in the user's modules. Its result may refer to these."""
    files: tuple[object, ...] = ()
    """The files among the arguments, which are its inputs under `NESTED_FILES`."""
    paths: tuple[PathLike[str], ...] = ()
    """The plain paths among the arguments, which are not inputs."""
    initializer: "Call | None" = None
    """A call to make once in each process, before this one. `shared` has its blobs too."""
