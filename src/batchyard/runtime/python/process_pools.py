"""Lets `multiprocessing` find a script's functions in a job, under every start method.

It pickles them by their names in `__main__`, and expects a spawned process to get them by running
the script again. A job has no script, so such a process loads the job's call instead.
"""

from __future__ import annotations

import gc
import sys
from functools import partial

from ..process.script import package_home

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SPAWN = "multiprocessing.spawn"
_BOOT = f"""
import sys
sys.path.insert(0, home)
if has_cloudpickle:
    import cloudpickle
from {__package__}.interpreter import Caller
del sys.path[0]
Caller(call, first).open(call, {{}})
"""


class _Boot:
    """Loads a call in the process that unpickles it."""

    def __init__(self, call: object, first: object) -> None:
        self._names = {"call": call, "first": first, "home": package_home()}

    def __reduce__(self) -> tuple[Any, ...]:
        # In an image, the driver's cloudpickle lies beside the runtime.
        file = getattr(sys.modules.get("cloudpickle"), "__file__", "")
        has_cloudpickle = file.startswith(f"{package_home()}/cloudpickle/")
        return exec, (_BOOT, self._names | {"has_cloudpickle": has_cloudpickle})


def _prepare(original: Any, call: object, first: object, name: str) -> dict[str, Any]:
    data: dict[str, Any] = original(name)
    data.pop("init_main_from_path", None)
    data.pop("init_main_from_name", None)
    return data | {"batchyard": _Boot(call, first)}


def _script_name(loaded: tuple[Any, ...], name: str) -> object:
    """What the script calls `name`, if it came with the `loaded` function and arguments."""
    if not name.startswith("__"):
        if name in (namespace := getattr(loaded[0], "__globals__", {})):
            if namespace.get("__name__") == "__main__":
                return namespace[name]
        # It may be an argument, or belong to a partial or a method. Earlier calls' copies must go.
        gc.collect()
        for value in gc.get_objects():
            if issubclass(type(value), (type, type(_prepare))) and value.__qualname__ == name:
                if value.__module__ == "__main__":
                    return value
    raise AttributeError(f"module '__main__' has no attribute '{name}'")


def _patch(call: object, first: object) -> None:
    names = vars(sys.modules[_SPAWN])
    original = names.setdefault("_batchyard_original", names["get_preparation_data"])
    names["get_preparation_data"] = partial(_prepare, original, call, first)


def share(
    call: object, first: object, loaded: tuple[Any, ...], once_imported: Callable[[str, Any], None]
) -> None:
    """Give the call that was just `loaded` to the processes that it starts."""
    vars(sys.modules["__main__"])["__getattr__"] = partial(_script_name, loaded)
    once_imported(_SPAWN, partial(_patch, call, first))
