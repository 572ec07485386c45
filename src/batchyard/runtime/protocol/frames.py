"""The messages between a driver and its agent on a login node: a JSON list, and some bytes.

    request   [number, operation, *arguments]
    answer    [number, value, error]

An error is null, or [errno, text, path]. Answers come in any order.
"""

from __future__ import annotations

import json
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

_SIZES = struct.Struct("!II")
CHANGED = -1
"""In place of an errno: a file is no longer the one that was seen."""
BYTES = {"bytes": True}
"""As a value or a last argument, this stands for the bytes of its message."""
SILENCE = 300.0
"""Seconds after which an agent that hears nothing leaves. sshd may take hours to miss a laptop."""


def packed(head: list[Any], data: bytes = b"") -> bytes:
    text = json.dumps(head).encode()
    return _SIZES.pack(len(text), len(data)) + text + data


def read(stream: IO[bytes]) -> tuple[list[Any], bytes] | None:
    """The next message, or None at the end of the stream."""
    if len(sizes := stream.read(_SIZES.size)) < _SIZES.size:
        return None
    first, second = _SIZES.unpack(sizes)
    text, data = stream.read(first), stream.read(second)
    return (json.loads(text), data) if len(text) + len(data) == first + second else None
