"""Puts entries into a store and takes them out. All of it blocks, and may race with others."""

import contextlib
import os
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import json

from batchyard.core.spec import STATE_FOLDER
from batchyard.readers.buckets import read_buckets
from batchyard.readers.settings import read_settings
from batchyard.runtime.base import files
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.protocol import is_url
from batchyard.runtime.transfer.transfers import Transfers

from .entries import FORMAT, Blob, Damaged, Entry, Lease, Output, decode
from .places import Bucket, copy_file, place_at


class NotStorable(OSError):
    """A job's outputs cannot go into the store. The store itself is in order."""


def name_of(kind: str, digest: str) -> str:
    return f"{kind}/{digest[:2]}/{digest}"


class Store:
    """The store that a project's settings name, or else the project's own."""

    def __init__(self, root: str) -> None:
        setting = read_settings(root, os.environ).store
        self.location: str = setting.value if setting else f"{root}/{STATE_FOLDER}/.store"
        transfers = Transfers(FileSystems(read_buckets(root, os.environ)))
        self.place = place_at(self.location, f"v{FORMAT}", transfers)

    def entry(self, key: str) -> Entry | None:
        """Raises `Damaged`."""
        data = self.place.read(name_of("entries", key))
        return None if data is None else decode(data, key)

    def find(self, key: str) -> Entry | None:
        """The entry, if it has all its blobs. Their bytes are checked when they are taken."""
        entry = self.entry(key)
        for blob in set(entry.blobs()) if entry else ():
            if self.place.size(name_of("blobs", blob.digest)) != blob.size:
                raise Damaged(f"the blob {blob.digest[:12]} is missing or cut short")
        return entry

    def lease(self, key: str, owner: str, blobs: Sequence[str] = ()) -> None:
        self.place.write(f"leases/{key}.{owner}", json.encode(Lease(time.time(), list(blobs))))

    def release(self, key: str, owner: str) -> None:
        with contextlib.suppress(OSError):
            self.place.delete(f"leases/{key}.{owner}")

    def note_use(self, key: str) -> None:
        with contextlib.suppress(OSError):
            self.place.write(name_of("used", key), json.encode(time.time()))

    def take(self, output: Output, path: str, may_link: bool = False) -> None:
        """Make `output` at `path`: a copy, or links to the blobs. Raises `Damaged`."""
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            for name, blob in sorted(output.members.items()):
                if blob is None:
                    os.mkdir(path + name)
                elif may_link and not blob.executable:
                    os.symlink(self.place.at(name_of("blobs", blob.digest)), path + name)
                else:
                    self.place.fetch(name_of("blobs", blob.digest), path + name)
                    if blob.executable:
                        mode = os.stat(path + name).st_mode
                        os.chmod(path + name, mode | (mode & 0o444) >> 2)
            is_whole = files.digest_path(path) == output.digest
        except FileNotFoundError:
            is_whole = False
        if not is_whole:
            self.require_whole(*filter(None, output.members.values()))
            raise Damaged("an output does not match its digest")

    def _holds(self, blob: Blob) -> bool:
        return self.place.digest(name_of("blobs", blob.digest)) == blob.digest

    def require_whole(self, *blobs: Blob) -> None:
        """Damaged blobs are removed, so that the next writer puts them back."""
        damaged = [blob.digest for blob in blobs if not self._holds(blob)]
        for digest in damaged:
            with contextlib.suppress(OSError):
                self.place.delete(name_of("blobs", digest))
        if damaged:
            raise Damaged(f"the blob {damaged[0][:12]} does not match its digest")

    @contextlib.contextmanager
    def writing(self, entry: Entry) -> Iterator["Writer"]:
        """Add files to `entry` through the writer. The entry then appears, or replaces another."""
        owner = os.urandom(8).hex()
        with contextlib.ExitStack() as stack:
            writer = Writer(self.place.transfers, stack)
            yield writer
            stack.callback(self.release, entry.key, owner)
            self.lease(entry.key, owner, [blob.digest for blob in writer.sources])
            for blob, source in writer.sources.items():
                name = name_of("blobs", blob.digest)
                if isinstance(self.place, Bucket):
                    if self.place.size(name) != blob.size:
                        self.place.upload(name, source)
                elif not self._holds(blob):
                    self.place.put(name, partial(self._copy_in, source, blob))
            self.place.write(name_of("entries", entry.key), entry.encode())

    def _copy_in(self, source: str, blob: Blob, path: str) -> None:
        if is_url(source):
            self.place.transfers.download_whole(source, path)
        else:
            copy_file(source, path)
        if files.digest_path(path) != blob.digest:
            raise NotStorable(f'"{source}" has changed since it was made')


class Writer:
    """Describes the files of a new entry, and gathers where their bytes are."""

    def __init__(self, transfers: Transfers, stack: contextlib.ExitStack) -> None:
        self.sources: dict[Blob, str] = {}
        self._transfers, self._stack = transfers, stack

    def file(self, location: str, digest: str = "") -> Blob:
        if not (found := self._transfers.stat(location)):
            raise NotStorable(f'"{location}" is gone')
        blob = Blob(digest or self._transfers.digest(found), found.size, found.executable)
        self.sources[blob] = location
        return blob

    def output(self, location: str, digest: str) -> Output:
        if not digest.startswith(files.DIRECTORY):
            if digest == "special":
                raise NotStorable(f'"{location}" is not a plain file')
            return Output(digest, {"": self.file(location, digest)})
        if is_url(location):  # Only the members' bytes give their digests.
            folder = self._stack.enter_context(tempfile.TemporaryDirectory())
            self._transfers.copy_all(self._transfers.listing(location + "/"), folder + "/")
            location = folder
        members: dict[str, Blob | None] = {"": None}
        for name, status in files.walk(location):
            is_folder = stat.S_ISDIR(status.st_mode)
            if not (is_folder or stat.S_ISREG(status.st_mode)) or not name.isprintable():
                raise NotStorable(f"{name!a} is not a plain file with a plain name")
            members["/" + name] = None if is_folder else self.file(f"{location}/{name}")

        def member_digest(path: str, _: object) -> str:
            blob = members.get(path[len(location) :])
            return blob.digest if blob else ""

        if files.digest_tree(location, member_digest) != digest:
            raise NotStorable(f'"{location}" has changed since it was made, or was added to')
        return Output(digest, members)
