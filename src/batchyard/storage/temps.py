"""Takes stock of `Temp` outputs, and removes them, in a folder or a bucket. All of it blocks."""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator

from msgspec import Struct

from batchyard.core.spec import STAMP
from batchyard.runtime.base import files
from batchyard.runtime.filesystems.base import Listing

from .contents import Contents

_MOVED_ASIDE = re.compile(r"\.kept-\d+(?=/|$)")
_FOLDER = re.compile(r"/(temp/[0-9a-f]{2}/[0-9a-f]{16})/")


def temp_folder_of(location: str) -> str:
    """The name in its workdir of the `Temp` folder that `location` lies in, or "".

    >>> temp_folder_of("s3://bucket/work/b-1/temp/ab/0123456789abcdef/parts/a.txt")
    'temp/ab/0123456789abcdef'
    """
    found = _FOLDER.search(location)
    return found[1] if found else ""


class Stock(Struct):
    """What can go of one job's `Temp` folder."""

    folder: str
    """As a spec spells it."""
    location: str
    sizes: dict[str, int]
    """By name. A directory's ends in a slash."""
    objects: Listing = {}

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def is_spent(self) -> bool:
        """Whether nothing is left but what cleaning always leaves."""
        kept = [name for name in self.sizes if _is_stamp(name)]
        return all(any(stamp.startswith(name) for stamp in kept) for name in self.sizes)

    def only(self, outputs: Collection[str]) -> "Stock":
        """The part that lies in these outputs, given by name."""
        stems = tuple(name + "/" for name in outputs)
        sizes = {n: size for n, size in self.sizes.items() if n in outputs or n.startswith(stems)}
        return Stock(self.folder, self.location, sizes, self.objects)

    def _listings(self) -> dict[str, Listing]:
        """In a bucket: what is at each name."""
        listings: dict[str, Listing] = {}
        for name, entry in self.objects.items():
            listings.setdefault(name, {})[""] = entry
            for cut in re.finditer("/", name):
                listings.setdefault(name[: cut.end()], {})[name[cut.end() :]] = entry
        return listings

    def is_edited(self, contents: Contents, removed: Collection[str]) -> bool:
        """Whether it is no longer as its job left it, but for what we have begun to remove."""
        listings = self._listings()
        for name in self.sizes.keys() - removed:
            location, path = f"{self.location}/{name}", f"{self.folder}/{name}".rstrip("/")
            if not (made := contents.made(location if self.objects else path)):
                continue
            if self.objects:
                assert contents.remote
                seen = contents.remote.seen(location, listings[name])
            else:
                seen = None if os.path.islink(location) else contents.study(path)
            if seen and seen[1] != made:
                return True
        return False

    def manifest(self, contents: Contents) -> dict[str, str]:
        """For `Record.removed`. Only a member that a job has read is worth its digest."""
        known, manifest = contents.records[0], dict.fromkeys(self.sizes, "")
        listings = self._listings()
        for name in self.sizes:
            path = f"{self.folder}/{name}".rstrip("/")
            if self.objects:
                assert contents.remote
                seen = contents.remote.seen(f"{self.location}/{name}", listings[name])
            elif known.get(path) and not contents.made(path):
                seen = contents.study(path)
                contents.forget(path)
            else:
                continue
            manifest[name] = seen[1] if seen else ""
        return manifest

    def remove(self, contents: Contents) -> None:
        if self.objects:
            assert contents.remote
            transfers = contents.remote.transfers
            names = (name for name in self.sizes if name in self.objects and not _is_stamp(name))
            transfers.discard_listed([self.objects[name] for name in names])
            return
        stamps = [name for name in self.sizes if _is_stamp(name)]
        gone = "/"
        # Sorted, a directory comes right before its members. A link is thus never followed.
        for name in sorted(self.sizes):
            if not name.startswith(gone) and not any(stamp.startswith(name) for stamp in stamps):
                files.remove(f"{self.location}/{name}".rstrip("/"))
                gone = name if name.endswith("/") else "/"
        if not os.listdir(self.location):
            os.rmdir(self.location)


def _is_stamp(name: str) -> bool:
    return name.count("/") == 1 and name.endswith("/" + STAMP)


def _is_moved_aside(name: str, was_published: Callable[[str], object]) -> bool:
    found = _MOVED_ASIDE.search(name)
    return found is not None and bool(was_published(name[: found.start()]))


def local_stock(folder: str, location: str, contents: Contents) -> Stock:
    sizes: dict[str, int] = {}
    links: tuple[str, ...] = ()

    def was_published(stem: str) -> str:
        return contents.made(f"{folder}/{stem}")

    for name, status in files.walk(location) if os.path.isdir(location) else ():
        if _is_moved_aside(name, was_published):
            continue
        is_directory, is_link = stat.S_ISDIR(status.st_mode), os.path.islink(f"{location}/{name}")
        links += (name + "/",) * (is_link and is_directory)
        is_elsewhere = is_link or name.startswith(links)
        if not (is_elsewhere and _is_stamp(name)):
            sizes[name + "/" * is_directory] = 0 if is_directory or is_elsewhere else status.st_size
    ours = {name: size for name, size in sizes.items() if _is_in_output(name, was_published)}
    return Stock(folder, location, ours)


def _is_in_output(name: str, was_published: Callable[[str], object]) -> bool:
    """What lies beside the outputs is not ours, and may be reached through somebody's link."""
    parts = name.rstrip("/").split("/")
    stems = ("/".join(parts[:count]) for count in range(1, len(parts) + 1))
    return any(map(was_published, stems))


def bucket_stock(folder: str, location: str, objects: Listing, contents: Contents) -> Stock:
    """`objects` is what lies below `location`."""
    sizes: dict[str, int] = {}

    def was_published(stem: str) -> str:
        return contents.made(f"{location}/{stem}") or contents.made(f"{location}/{stem}/")

    for name, entry in objects.items():
        if name and not _is_moved_aside(name, was_published):
            sizes |= {name[: cut.end()]: 0 for cut in re.finditer("/", name)}
            sizes[name] = entry.size
    ours = {name: size for name, size in sizes.items() if _is_in_output(name, was_published)}
    return Stock(folder, location, ours, objects)


def link_targets(locations: Iterable[str]) -> Iterator[str]:
    """Where the links at or below these local places lead: next, and in the end."""
    stack = list(locations)
    while stack:
        location = stack.pop()
        try:
            mode = os.lstat(location).st_mode
            if stat.S_ISLNK(mode):
                next_hop = os.path.join(os.path.dirname(location), os.readlink(location))
                folder, name = os.path.split(next_hop)
                yield from (f"{os.path.realpath(folder)}/{name}", os.path.realpath(location))
            elif stat.S_ISDIR(mode):
                with os.scandir(location) as entries:
                    inner = (entry for entry in entries if entry.name not in files.IGNORED)
                    stack += (e.path for e in inner if e.is_symlink() or e.is_dir())
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
