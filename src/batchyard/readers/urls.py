"""Reads sheets and matches globs at URLs, while a batch is being written."""

import os
import tempfile
from collections.abc import Iterable

from batchyard.core.errors import InvalidInput
from batchyard.readers.buckets import read_buckets
from batchyard.readers.text import MIB, read_bytes
from batchyard.runtime.base.errors import CallFailed
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.protocol import is_web
from batchyard.runtime.transfer.transfers import Transfers
from batchyard.storage import globs
from batchyard.storage.paths import normal_url


def _transfers(root: str) -> Transfers:
    return Transfers(FileSystems(read_buckets(root, os.environ)))


def read_url(url: str, label: str, most: int, root: str) -> bytes:
    """Like `read_bytes`. `root` is the project, whose settings say how to reach the bucket."""
    transfers = _transfers(root)
    too_large = InvalidInput(f"{label}: larger than the limit of {most // MIB} MiB; split it")
    try:
        url = normal_url(url)
        listing = transfers.survey([url])[url]
        if isinstance(listing, CallFailed):
            raise listing
        if listing and listing[""].size <= most:
            transfers.flow.most = 2 * most  # A web server need not say how much it will send.
            with tempfile.TemporaryDirectory() as folder:
                transfers.copy_all(listing, f"{folder}/file")
                return read_bytes(f"{folder}/file", label, most)
    except (OSError, ValueError) as error:
        raise too_large if transfers.flow.moved > most else InvalidInput(str(error)) from None
    raise too_large if listing else InvalidInput(f"{label}: no such file")


def absent_urls(urls: Iterable[str], root: str) -> set[str]:
    """Those at which there is surely nothing. The run reports any that cannot be reached."""
    try:
        normal = {url: normal_url(url) + "/" * url.endswith("/") for url in urls}
        listings = _transfers(root).survey(list(normal.values()))
    except (OSError, ValueError):
        return set()
    return {url for url, asked in normal.items() if not listings[asked]}


def glob_url(pattern: str, root: str) -> tuple[str, list[str]]:
    """The folder that a pattern starts in, and the URLs that match, sorted."""
    transfers = _transfers(root)
    try:
        if is_web(pattern):
            if "*" in pattern:
                raise ValueError(f'"{pattern}": a web server cannot be listed; put URLs in a sheet')
            return pattern[: pattern.partition("?")[0].rfind("/") + 1], [pattern]
        url = normal_url(pattern)
        if url.count("/") < 3:
            raise ValueError(f'"{pattern}" is a whole bucket; add a pattern such as *.txt')
        folder, names = globs.find(transfers, url + "/" * pattern.endswith("/"))
    except (OSError, ValueError) as error:
        raise InvalidInput(str(error)) from None
    return folder, [folder + name for name in names]
