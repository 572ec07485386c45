"""Matches glob patterns against the names in a bucket, as a shell would against files."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from batchyard.runtime.transfer.transfers import Transfers


def _fits(parts: list[str], pattern: list[str], hidden: bool) -> bool:
    if not pattern or not parts:
        return not parts and set(pattern) <= {"**"}
    is_shown = hidden or not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _fits(parts, pattern[1:], hidden) or (is_shown and _fits(parts[1:], pattern, hidden))
    return is_shown and fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:], hidden)


def matching(names: Iterable[str], pattern: str, hidden: bool = False) -> list[str]:
    """The files among `names` that fit, or for a pattern that ends in /, the folders around them.

    >>> names = ["a.txt", ".b.txt", "x/c.txt", "x/y/"]
    >>> matching(names, "*.txt"), matching(names, "**/*.txt"), matching(names, "*/*/")
    (['a.txt'], ['a.txt', 'x/c.txt'], ['x/y/'])
    """
    if pattern.endswith("/"):
        names = {name[: cut.end()] for name in names for cut in re.finditer("/", name)}
    else:
        names = [name for name in names if name and not name.endswith("/")]
    parts = re.sub(r"(^|/)(\*\*/)+", r"\1**/", pattern).removesuffix("/").split("/")
    if parts[-1] == "**":
        parts.append("*")
    return sorted(n for n in names if _fits(n.removesuffix("/").split("/"), parts, hidden))


def find(transfers: Transfers, pattern: str) -> tuple[str, list[str]]:
    """The folder that a pattern for URLs starts in, and the matches, relative to that."""
    prefix = re.split(r"[*?[]", pattern.removesuffix("/"))[0]
    folder = prefix[: prefix.rfind("/") + 1]
    names = [entry.location[len(folder) :] for entry in transfers.entries(prefix)]
    rest = pattern[len(folder) :]
    return folder, [rest] if rest in names else matching(names, rest)
