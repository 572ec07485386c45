"""The records in a store. A change that old readers cannot ignore needs a new `FORMAT`."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Annotated, Any

from msgspec import DecodeError, Meta, Struct, json

from batchyard.journal.rows import Origin
from batchyard.runtime.transfer.transfers import require_safe_name

FORMAT = 1
_Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Damaged(OSError):
    """An entry or one of its blobs is not as it was written."""


class Blob(Struct, array_like=True, frozen=True):
    """One file's bytes."""

    digest: _Digest
    size: int
    executable: bool = False


class Output(Struct):
    """A file or a directory, as a job made it."""

    digest: str
    members: dict[str, Blob | None]
    """By what follows the output's path: "" for a file, or "/a/b". None is a folder."""


class Entry(Struct):
    """All that one job left."""

    key: _Digest
    created: float
    made_in: tuple[str, str, str]
    """The project's folder, the batch and the job."""
    origin: Origin
    """Who ran it, where and when."""
    outputs: list[Output | None] = []
    logs: dict[str, Blob] = {}
    result: dict[str, Any] | None = None
    result_blob: Blob | None = None

    def blobs(self) -> Iterator[Blob]:
        for output in filter(None, self.outputs):
            yield from filter(None, output.members.values())
        yield from self.logs.values()
        if self.result_blob:
            yield self.result_blob

    def encode(self) -> bytes:
        """Its checksum on one line, and itself on the next."""
        text = json.encode(self)
        return sha256(text).hexdigest().encode() + b"\n" + text


def decode(data: bytes, key: str) -> Entry:
    checksum, _, text = data.partition(b"\n")
    if checksum != sha256(text).hexdigest().encode():
        raise Damaged("its record does not match its checksum")
    try:
        entry = json.decode(text, type=Entry)
        for output in filter(None, entry.outputs):
            for name in filter(None, output.members):
                if name[0] != "/" or "\0" in name:
                    raise ValueError(f"{name!r} is no file's name")
                require_safe_name(name[1:], name)
    except (DecodeError, ValueError, RecursionError, OSError) as error:
        raise Damaged(f"its record cannot be read: {error}") from None
    if entry.key != key:
        raise Damaged("its record is that of another key")
    return entry


class Lease(Struct):
    """Says that a running batch needs an entry, and these blobs that no entry may name yet."""

    taken: float
    blobs: list[str] = []
