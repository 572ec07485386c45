"""Reads `requirements`, or the `pip:` part of an environment, into lines that any machine can use."""

import os
import re
from collections.abc import Iterable

from msgspec import Struct

from batchyard.core.errors import InvalidInput
from batchyard.core.provisions import is_requirements_file
from batchyard.readers.text import MIB, decode, quoted, read_bytes
from batchyard.runtime.python.packages import canonical

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(.+)")
_PLACE = re.compile(r"(-e|--editable|-f|--find-links)[\s=]*(.+)")
_FLAG = re.compile(
    r"-i|--(index-url|extra-index-url|no-index|pre|trusted-host|prefer-binary|require-hashes"
    r"|no-binary|only-binary)\b"
)
_NAMED = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(\[[\w\s,.-]*\])?\s*($|[;(]|--hash|[<>]|[=!~]=)")
_URL = re.compile(r"\w[\w+.-]*://|\w[\w.\[\], -]*@")
_ARCHIVES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2")


class Requirements(Struct):
    lines: list[str] = []
    """As in a requirements file. `./` stands for the project's folder."""
    constraints: list[str] = []

    @property
    def names(self) -> list[str]:
        return [canonical(found[1]) for found in map(_NAMED.match, self.lines) if found]

    @property
    def direct(self) -> list[str]:
        """Paths, URLs and git requirements, which no version describes."""
        return list(filter(is_direct, self.lines))

    def within(self, root: str) -> list[str]:
        """The lines, with absolute paths."""
        from pathlib import Path

        def absolute(found: re.Match[str]) -> str:
            path = Path(os.path.normpath(f"{root}/{found[2]}"))
            return f"{found[1]}{path.as_uri()}{found[3] or ''}"

        return [re.sub(r"^(--find-links |)\./([^[]*)(\[.*)?$", absolute, x) for x in self.lines]


def is_direct(line: str) -> bool:
    """
    >>> [is_direct(line) for line in ("a>=1", "a @ git+ssh://host/a", "a-1-py3-none-any.whl")]
    [False, True, True]
    """
    return not line.startswith("-") and (line.endswith(_ARCHIVES) or not _NAMED.match(line))


def read_requirements(items: Iterable[str], root: str) -> Requirements:
    """The option's items: requirements, and files of them. Raises `InvalidInput`."""
    found = Requirements()
    for item in items:
        if is_requirements_file(item):
            _add_file(found, found.lines, os.path.expanduser(item), root, ())
        else:
            found.lines.append(f"./{item}" if item.startswith("..") else item)
    return found


def _add_file(
    found: Requirements, into: list[str], label: str, root: str, above: tuple[str, ...]
) -> None:
    if (label := os.path.normpath(label)) in above:
        raise InvalidInput(f"{label}: it includes itself")
    text = decode(read_bytes(os.path.join(root, label), label, 8 * MIB), label)
    begun = ""
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = begun + re.sub(r"(^|\s)#.*", "", line).strip()
        begun = line[:-1] + " " if line.endswith("\\") else ""
        if not begun:
            add_line(found, " ".join(line.split()), (label, number), root, into, above)


def add_line(
    found: Requirements,
    line: str,
    place: tuple[str, int],
    root: str,
    into: list[str] | None = None,
    above: tuple[str, ...] = (),
) -> None:
    """One line of the file at `place`, at whose folder its relative paths start."""
    into, folder = found.lines if into is None else into, os.path.dirname(place[0])

    def placed(path: str) -> str:
        path = path.removeprefix("file:") if re.match(r"file:[^/]", path) else path
        if "://" in path or path.startswith("/"):
            return path
        joined = os.path.normpath(os.path.join(folder, path))
        return joined if os.path.isabs(joined) else f"./{joined}"

    if included := _INCLUDE.fullmatch(line):
        into = found.constraints if included[1] in ("-c", "--constraint") else into
        _add_file(found, into, placed(included[2]), root, (*above, place[0]))
    elif path := _PLACE.fullmatch(line):
        # An editable install would tie the job to the driver's folder, so it is a copy.
        into.append("--find-links " * (path[1] in ("-f", "--find-links")) + placed(path[2]))
    elif _FLAG.match(line) or _URL.match(line) or (_NAMED.match(line) and not is_direct(line)):
        into.append(line)
    elif line.startswith(".") or "/" in line.partition(" ")[0] or line.endswith(_ARCHIVES):
        into.append(placed(line))
    elif line:
        raise InvalidInput(
            f'{place[0]}, line {place[1]}: {quoted(line)} is no requirement; write it like "numpy==2.1"'
        )
