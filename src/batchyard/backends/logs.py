"""Reads on in an attempt's logs: its own files, or their copies in a bucket workdir."""

import os
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from batchyard.journal.layout import Layout

if TYPE_CHECKING:
    from batchyard.runtime.transfers import Transfers

Stream = Literal["stdout", "stderr", "both"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
_MOST = 1 << 22
"""Bytes of one stream in one answer."""
_TRIES = 3


class Printed(Struct):
    """What an attempt printed after some position. With no pieces, there is no more for now."""

    pieces: list[tuple[Stream, bytes]]
    """A service that keeps one log for the two streams says "both"."""
    position: Any
    """To read on from. Only its maker knows what it means."""


def read_files(layout: Layout, settings: Any, key: str, position: dict[str, int] | None) -> Printed:
    """The position counts bytes by stream, so it holds for a file and for its copy alike."""
    offsets, folder = dict(position or {}), layout.attempt(key)
    workdir = getattr(settings, "workdir", None) or ""
    pieces = []
    for stream in STREAMS:
        start = offsets.get(stream, 0)
        data = _read_file(f"{folder}/{stream}", start)
        if data is None and "://" in workdir:
            copies = layout.in_workdir(folder, layout.prefix_in(workdir))
            data = _read_copy(_transfers(layout.root), f"{copies}/{stream}", start)
        if data:
            offsets[stream] = start + len(data)
            pieces.append((stream, data))
    return Printed(pieces, offsets)


def _read_file(path: str, start: int) -> bytes | None:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(_MOST)
    except FileNotFoundError:
        return None


@cache
def _transfers(root: str) -> "Transfers":
    from batchyard.readers.buckets import read_buckets
    from batchyard.runtime.stores import Stores
    from batchyard.runtime.transfers import Transfers

    return Transfers(Stores(read_buckets(root, os.environ)))


def _read_copy(transfers: "Transfers", url: str, start: int) -> bytes:
    from batchyard.runtime.stores.base import Changed

    store = transfers.stores.of(url)

    def read() -> bytes:
        chunks: list[bytes] = []
        if (entry := store.stat(url)) and entry.size > start:
            store.read(entry, start, min(entry.size, start + _MOST), chunks.append)
        return b"".join(chunks)

    for _ in range(_TRIES):
        try:
            return transfers.flow.tried(store, read)
        except Changed:
            continue  # A longer copy took its place between the two requests.
    return b""
