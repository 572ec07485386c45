"""Reads a user's file within a size limit, and decodes it however it was saved."""

import codecs
import os
from collections.abc import Iterable

from batchyard.core.errors import InvalidInput

MIB = 1 << 20

# UTF-32's marks begin with UTF-16's, so they come first.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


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
    encoding = _unmarked_encoding(data)
    for mark, marked in _MARKS:
        if data.startswith(mark):
            data, encoding = data[len(mark) :], marked
            break
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = _as_windows_1252(data) if encoding == "utf-8" else ""
        if not text:
            line = data[: error.start].decode(encoding).count("\n") + 1
            raise InvalidInput(
                f"{label}, line {line}: its encoding is mixed or unknown; save it as UTF-8"
            ) from None
    if "\0" in text:
        raise InvalidInput(f"{label}: not a text file; save it as UTF-8 text")
    # A final Ctrl-Z is how some Windows tools end a file.
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if text.startswith("```") and text.rstrip().endswith("\n```"):
        # Pasted from a chat or a README, fence and all. Its first line stays, to keep the numbers.
        return text[text.index("\n") : text.rindex("```")]
    return text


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


def _unmarked_encoding(data: bytes) -> str:
    head = data[:200]
    if head[1::2].count(0) > len(head) // 4:
        return "utf-16-le"
    if head[0::2].count(0) > len(head) // 4:
        return "utf-16-be"
    return "utf-8"


def _as_windows_1252(data: bytes) -> str:
    """Empty where that would garble it: some of it is UTF-8, or it is neither."""
    if not data.decode("utf-8", "ignore").isascii():
        return ""
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return ""
