"""Reads plain data out of a stored result, without importing or calling anything that it names.

A result is a pickle, and loading one runs code. Here every name in it becomes an inert stand-in.
"""

import io
import math
import os
import pickle
import struct
from binascii import a2b_base64
from typing import Any

from batchyard.core.report import Report
from batchyard.core.units import format_size
from batchyard.journal.layout import Layout
from batchyard.runtime.base.files import blob_path

_MOST_BYTES = 1 << 20
_MOST_ITEMS = 200_000
"""A small pickle can name one list so often that its copies would fill the memory."""
_NUMPY_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i"}
_NUMPY_CODES |= {"i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q"}


class _StandIn:
    """What a pickle would have made. It notes what it is given, and does nothing."""

    origin = ("", "")
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        if cls.origin[1].startswith("_make_skeleton_"):  # A class that travels by value.
            return _stand_in("", str(args[1]))
        made = super().__new__(cls)
        made.args = args
        return made

    def __call__(self, *args: object) -> "_StandIn":
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def _ignore(self, *args: object) -> None:
        return

    append = extend = add = __setitem__ = _ignore


def _stand_in(module: str, name: str) -> type:
    return type("StandIn", (_StandIn,), {"origin": (module, name)})


class _InertReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _stand_in(module, name)


class _Copier:
    """Copies what the reader made into values that JSON can hold."""

    def __init__(self) -> None:
        self._left = _MOST_ITEMS

    def copy(self, value: Any) -> object:
        self._left -= 1 + (len(value) >> 6 if type(value) is str else 0)
        if self._left < 0:
            raise ValueError("it is too large")
        kind = type(value)
        if kind is float:
            return value if math.isfinite(value) else str(value)
        if kind is str:
            return value.encode(errors="backslashreplace").decode()
        if kind is int and value.bit_length() > 10_000:
            return "<int>"
        if value is None or kind in (bool, int):
            return value
        if kind in (list, tuple):
            return [self.copy(item) for item in value]
        if kind is dict:
            copied = {str(self.copy(key)): self.copy(item) for key, item in value.items()}
            return copied if len(copied) == len(value) else "<dict>"
        if not isinstance(value, _StandIn):
            return "<class or function>" if kind is type else f"<{kind.__name__}>"
        module, name = value.origin
        if module.startswith("numpy.") and name == "scalar":
            dtype, data = value.args
            if code := _NUMPY_CODES.get(dtype.args[0]):
                return self.copy(struct.unpack(dtype.state[1].strip("|") + code, data)[0])
        if module.startswith("numpy.") and name in ("_reconstruct", "_frombuffer"):
            return "<ndarray>"
        return self.copy(f"<{name}>") if name[:1] != "_" else "<object>"


def plain_result(layout: Layout, report: Report) -> object:
    """Numbers, text, lists and dicts as they are. Any other value is named: `<DataFrame>`."""
    assert report.result
    try:
        if "data" in report.result:
            data = a2b_base64(report.result["data"])
        else:
            with open(blob_path(layout.blobs, report.result["digest"]), "rb") as file:
                if (size := os.fstat(file.fileno()).st_size) > _MOST_BYTES:
                    return f"<{format_size(size)}>"
                data = file.read()
    except FileNotFoundError:
        return "<not stored here>"
    try:
        return _Copier().copy(_InertReader(io.BytesIO(data)).load())
    except Exception:  # noqa: BLE001 (a stand-in cannot play every part that a pickle gives it)
        return "<object>"
