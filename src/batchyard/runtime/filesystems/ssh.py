"""The files of a target's cluster, as `ssh://TARGET/path`. `cluster.tree` is the other side."""

from __future__ import annotations

import contextlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cached_property, partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from ..base import files
from ..base.errors import AskForAccess, CallFailed
from ..protocol.frames import CHANGED
from .base import PAGE, Changed, FileInfo, FileSystem, Listing, Stopped, chunks_of, damaged
from .ssh_link import Link, link_to

if TYPE_CHECKING:
    from .flow import Flow

_TEMP = re.compile(r"-[0-9a-f]{12}/temp/\w\w/\w{16}/")
_PART = 1 << 19
_PARTS_UNDER_WAY = 6
"""For one file. More would fill a slow link, and keep the calls to Slurm waiting."""


def _in_turn(requests: Iterable[Future[Any]]) -> Iterator[Any]:
    """The answers to requests, of which several are under way at any time."""
    waiting: deque[Future[Any]] = deque()
    for request in requests:
        waiting.append(request)
        if len(waiting) == _PARTS_UNDER_WAY:
            yield waiting.popleft().result()
    yield from (request.result() for request in waiting)


class Ssh(FileSystem):
    """Its settings are a target's `host`, `ssh`, `python` and `workdir`, and the project's `folder`."""

    hashes_in_place = True

    @cached_property
    def link(self) -> Link:
        if "host" not in self.settings:
            name = self.root.partition("://")[2]
            raise CallFailed(f'batchyard.toml has no target "{name}" with a host')
        return link_to(self.settings)

    @property
    def _workdir(self) -> str:
        return str(self.settings.get("workdir"))

    def _path(self, url: str) -> str:
        return url[len(self.root) :] or "/"

    @contextlib.contextmanager
    def _about(self, url: str) -> Iterator[None]:
        try:
            yield
        except Stopped:
            raise
        except CallFailed as error:
            raise type(error)(f'"{url}": {error}') from None
        except OSError as error:
            is_ours = error.filename and "/.batchyard-part-" in error.filename
            place = url if is_ours or not error.filename else self.root + error.filename
            if error.errno == CHANGED:
                raise Changed(f'"{place}" {error.strerror}') from None
            kind = AskForAccess if isinstance(error, PermissionError) else CallFailed
            raise kind(f'"{place}": {error.strerror}') from None

    def _send(self, method: str, url: str, *arguments: Any) -> Future[Any]:
        return self.link.send("tree", self._workdir, method, self._path(url), *arguments)

    def _call(self, method: str, url: str, *arguments: Any) -> Any:
        with self._about(url):
            return self._send(method, url, *arguments).result()

    def _info(self, entry: list[Any], top: str = "") -> FileInfo:
        """Its version is the folder that it was listed from, which deleting it leaves in place."""
        path, size, stamp, executable = entry
        return FileInfo(self.root + path, size, stamp, top, executable=executable)

    def stat(self, location: str) -> FileInfo | None:
        entry = self._call("stat", location)
        return self._info(entry) if entry else None

    def page(self, prefix: str, start: str) -> tuple[list[FileInfo], bool]:
        path = self._path(prefix)
        with self._about(prefix):
            entries, has_more = self.link.call("page", self._workdir, path, start[len(self.root) :])
        return [self._info(entry, path[: path.rfind("/") + 1]) for entry in entries], has_more

    def listings(self, urls: list[str]) -> dict[str, Listing]:
        if "host" not in self.settings:
            # The target was renamed or removed. What its workdir held can be made again.
            return {url: {} for url in urls if _TEMP.search(url)}
        found: dict[str, Listing] = {}
        lots = [urls[first : first + PAGE] for first in range(0, len(urls), PAGE)]
        with self._about(urls[0]):
            send = partial(self.link.send, "listings", self._workdir)
            answers = _in_turn(send(list(map(self._path, lot))) for lot in lots)
            for url, entries in zip(urls, (each for lot in answers for each in lot), strict=True):
                if entries is not None:
                    top = self._path(url) if url[-1] == "/" else ""
                    infos = (self._info(entry, top) for entry in entries)
                    found[url] = {info.location[len(url) :]: info for info in infos}
        return found

    def digest(self, location: str) -> tuple[str, bool]:
        digest, is_settled = self._call("digest", location)
        return digest, is_settled

    def read(
        self, entry: FileInfo, start: int, end: int, write: Callable[[bytes], object]
    ) -> FileInfo:
        send = partial(self._send, "read", entry.location, entry.stamp)
        answers = _in_turn(send(at, min(_PART, end - at)) for at in range(start, end, _PART))
        while True:
            # An error of `write` is this machine's, and must not be put down to the URL.
            with self._about(entry.location):
                data = next(answers, None)
            if data is None:
                return entry
            write(data)

    def write(self, source: FileInfo, url: str, over: FileInfo | None, flow: Flow) -> FileInfo:
        if url.endswith("/"):
            return self._info(flow.tried(self, partial(self._call, "make_folder", url)))
        digest, replaced = files.digest_path(source.location), over and over.stamp
        # By its contents, so that a later driver goes on with the same upload too.
        mark = sha256(f"{digest} {url!a}".encode()).hexdigest()[:16]
        counted = 0

        def parts(at: int) -> Iterator[Future[Any]]:
            nonlocal counted
            if not source.size:
                yield self._send("append", url, mark, 0, b"")
            for chunk in chunks_of(source.location, at, max(source.size - at, 0)):
                for first in range(0, len(chunk), _PART):
                    yield self._send("append", url, mark, at, part := chunk[first : first + _PART])
                    at += len(part)
                    flow.advance(max(at - counted, 0))
                    counted = max(at, counted)

        def upload() -> FileInfo:
            at = self._call("begin", url, replaced, mark) if source.size > _PART else 0
            with self._about(url):
                deque(_in_turn(parts(at)), 0)
            if entry := self._call("finish", url, replaced, mark, digest, source.executable):
                return self._info(entry)
            if files.digest_path(source.location) != digest:
                raise Changed(f'"{source.location}" changed while it was uploaded')
            raise damaged(url)

        return flow.tried(self, upload)

    def copy(self, source: FileInfo, url: str, over: FileInfo | None, flow: Flow) -> FileInfo:
        path = "/" + source.location.split("/", 3)[3]
        request = partial(
            self._call, "copy", self.root + path, source.stamp, self._path(url), over and over.stamp
        )
        entry = flow.tried(self, request)
        flow.advance(source.size)
        return self._info(entry)

    def delete(self, entry: FileInfo) -> None:
        self._call("delete", entry.location, entry.stamp, entry.version)

    def discard(self, entries: list[FileInfo]) -> list[FileInfo]:
        paths = [(self._path(entry.location), entry.version) for entry in entries]
        with self._about(entries[0].location):
            self.link.call("discard", self._workdir, paths)
        return []
