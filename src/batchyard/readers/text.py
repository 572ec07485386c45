"""Reads a user's file within a size limit, and decodes it however it was saved."""

import os
import re
import sys
from collections.abc import Iterable
from functools import cache

from batchyard.core.errors import InvalidInput
from batchyard.core.text import printable

MIB = 1 << 20

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_bytes(path: str, label: str, most: int) -> bytes:
    """The contents of a file or pipe. `label` is what messages call it."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(most + 1) if size <= most else b""
    except FileNotFoundError:
        raise InvalidInput(f"{label}: no such file") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(f"{label}: cannot be read: {cause}") from None
    if max(size, len(data)) > most:
        raise InvalidInput(f"{label}: larger than the limit of {most // MIB} MiB; split it")
    return data


def decode(data: bytes, label: str) -> str:
    """Text with plain line feeds, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    import chardet

    # A final Ctrl-Z is how some Windows tools end a file.
    encoding = chardet.detect(
        data.removesuffix(b"\x1a"),
        max_bytes=len(data) + 1,
        include_encodings=_ENCODINGS,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    try:
        text = data.decode(encoding) if encoding else None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InvalidInput(
            f"{label}: it holds control characters, or its encoding is unknown; "
            "save it as UTF-8 text"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if encoding == "cp1252" and (odd := re.search(r"[^\0-\x7f][^\s,;]{0,20}", text)):
        line = text.count("\n", 0, odd.start()) + 1
        word = re.split(r"\W", text[max(odd.start() - 20, 0) : odd.start()])[-1] + odd[0]
        warn(
            f"{label} is read as Windows-1252, so line {line} has {quoted(word)}; "
            "if that is wrong, save it as UTF-8"
        )
    if text.startswith("```") and text.rstrip().endswith("\n```"):
        # Pasted from a chat or a README, fence and all. Its first line stays, to keep the numbers.
        return text[text.index("\n") : text.rindex("```")]
    return text


@cache
def warn(message: str) -> None:
    """Tell the user of a likely slip in their input, once."""
    print(f"batchyard: warning: {printable(message)}", file=sys.stderr)


def quoted(text: str, most: int = 80) -> str:
    """A user's text for a message: in quotes, short, and unable to drive a terminal."""
    if len(text) > most:
        text = text[: most - 3] + "..."
    return '"' + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) + '"'


def listed(names: list[str] | tuple[str, ...], most: int = 12) -> str:
    """The first few of `names`, quoted, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(quoted(name) for name in names[:most]) + more


def assignments(flag: str, given: Iterable[str]) -> dict[str, list[str]]:
    """The values of a repeated `NAME=VALUE` flag, by name.

    >>> assignments("-p", ["k=1", "k=a=b"])
    {'k': ['1', 'a=b']}
    """
    found: dict[str, list[str]] = {}
    for assignment in given:
        name, equals, value = assignment.partition("=")
        if not equals or not name.strip():
            raise InvalidInput(f"{flag} {quoted(assignment)}: write it as NAME=VALUE")
        found.setdefault(name.strip(), []).append(value)
    return found
