"""Reads the next part of an attempt's logs, from its own files or from a workdir at a URL."""

import contextlib
import os
import time
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct, json

from batchyard.journal.layout import Layout

if TYPE_CHECKING:
    from batchyard.runtime.transfer.transfers import Transfers

Stream = Literal["stdout", "stderr", "both"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
_MOST = 1 << 22
"""The most bytes of one stream in one answer."""
_ASKED: dict[str, float] = {}
"""When this process last asked for prompt copies, by the attempt's URL."""


class Printed(Struct):
    """What an attempt printed after some position. With no pieces, there is no more for now."""

    pieces: list[tuple[Stream, bytes]]
    """A service that keeps one log for the two streams says "both"."""
    position: Any
    """Where the next read begins. Only the back end knows what it means."""


def read_files(
    layout: Layout,
    workdir: str,
    key: str,
    position: dict[str, int] | None,
    buckets: Mapping[str, Mapping[str, Any]] | None = None,
) -> Printed:
    """What an attempt printed after `position`, which counts the bytes of each stream.

    `workdir` and `buckets` are the back end's `workdir_url` and `bucket_settings`.
    """
    folder = layout.attempt(key)
    if workdir and not os.path.isdir(folder):
        url = layout.in_workdir(folder, layout.prefix_in(workdir, create=False))
        ask_for_prompt_copies(url, transfers_for(layout.root, buckets or {}))
    offsets, pieces = dict(position or {}), []
    for stream in STREAMS:
        start = offsets.get(stream, 0)
        if data := read_file(layout, workdir, f"{folder}/{stream}", start, buckets):
            offsets[stream] = start + len(data)
            pieces.append((stream, data))
    return Printed(pieces, offsets)


def ask_for_prompt_copies(url: str, transfers: "Transfers") -> None:
    """Tell the attempt at `url` that its logs are being read. The reader may lack the right to."""
    from batchyard.runtime.transfer.bucket_workdir import BucketWorkdir
    from batchyard.runtime.transfer.log_uploads import FOLLOW_GAP, FOLLOWED

    if (now := time.time()) >= _ASKED.get(url, 0) + FOLLOW_GAP:
        _ASKED[url] = now
        with contextlib.suppress(OSError):
            BucketWorkdir(url, transfers).write(FOLLOWED, str(now).encode())


def read_file(
    layout: Layout,
    workdir: str,
    path: str,
    start: int,
    buckets: Mapping[str, Mapping[str, Any]] | None,
) -> bytes:
    """The next bytes of a file in an attempt's folder, or of its copy."""
    try:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(_MOST)
    except FileNotFoundError:
        if not workdir:
            return b""
    url = layout.in_workdir(path, layout.prefix_in(workdir, create=False))
    from batchyard.runtime.filesystems.base import Changed

    try:
        return transfers_for(layout.root, buckets or {}).read(url, start, _MOST) or b""
    except Changed:
        return b""  # The job keeps uploading longer copies. The next call reads on.


def transfers_for(root: str, buckets: Mapping[str, Mapping[str, Any]]) -> "Transfers":
    return _transfers(root, json.encode(buckets))


@cache
def _transfers(root: str, buckets: bytes) -> "Transfers":
    from batchyard.readers.buckets import read_buckets, with_defaults
    from batchyard.runtime.filesystems import FileSystems
    from batchyard.runtime.transfer.transfers import Transfers

    return Transfers(
        FileSystems(with_defaults(read_buckets(root, os.environ), json.decode(buckets)))
    )
