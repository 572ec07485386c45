"""Rules for users' text: what can be stored and passed to a process, and how it is shown."""

import os
import re
import sys

_CONTROL = r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def checked(text: str) -> str:
    """`text`, if a process and the journal can both take it. Otherwise ValueError."""
    if "\0" in text:
        raise ValueError(f"{text[:60]!r} holds a NUL character, which no process can be given")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            if sys.getfilesystemencoding() == "ascii":
                raise _beyond_locale(text) from None
            raise ValueError(f"{text[:60]!r} is not valid UTF-8") from None
    return text


def checked_path(path: str) -> str:
    """`path`, if it is `checked` and this Python can also name such a file."""
    try:
        os.fsencode(checked(path))
    except UnicodeEncodeError:
        raise _beyond_locale(path) from None
    return path


def _beyond_locale(text: str) -> ValueError:
    return ValueError(
        f"{text[:60]!r} has characters that this locale's encoding, "
        f"{sys.getfilesystemencoding()}, lacks; set PYTHONUTF8=1"
    )


def is_variable(name: object) -> bool:
    """Whether a shell can have a variable of this name."""
    return isinstance(name, str) and name.isascii() and name.isidentifier()


def printable(text: str) -> str:
    r"""`text` without the power to drive a terminal: colours go, other controls are spelt out.

    >>> print(printable("\x1b[31mred\x1b[0m \x1b[2J"))
    red \x1b[2J
    """
    if text.replace("\n", "").isprintable():
        return text
    return re.sub(_CONTROL, lambda m: "" if len(m[0]) > 1 else ascii(m[0])[1:-1], text)
