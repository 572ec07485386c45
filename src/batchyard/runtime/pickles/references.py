"""The objects that a pickle refers to by name: batchyard's own, and each process's singletons.

Our classes and functions are stored as `batchyard:Name`, so the modules that define them can move.
"""

import os
import sys
from importlib import import_module
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

PACKAGE = "batchyard"
_RELEASED = {
    "api.batch": "Batch",
    "api.executor": "Executor",
    "api.exits": "without_traceback",
    "api.files": "File Temp Url",
    "api.job": "Job JobFailed NoSuchOutput NotRun Output RemoteTraceback",
    "api.run": "BatchFailed Run TargetInfo",
    "api.sheets": "read_sheet",
    "core.errors": "BatchBusy BatchyardError Interrupted InvalidInput",
    "hail.calls": "_performer",
}
"""Where 0.1.0 had these names. Its pickles and fingerprints say so, so this table never changes."""
_RELEASED_IN = {
    name: f"{PACKAGE}.{module}" for module, names in _RELEASED.items() for name in names.split()
}
_PUBLIC_PACKAGES = (f"{PACKAGE}.hail", f"{PACKAGE}.fleet")
_SINGLETONS = {
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Random": ("random", "_inst"),
    "MPContext": ("mpmath", "mp"),
    type(os.environ).__name__: ("os", "environ"),
}
"""By the name of their class. Every scipy distribution holds numpy's global generator."""


def module_label(value: Any) -> Any:
    """The module of a class or function, as fingerprints name it.

    >>> module_label(module_label), module_label(os.walk)
    ('batchyard', 'os')
    """
    module = getattr(value, "__module__", "")
    if not (isinstance(module, str) and module.startswith(f"{PACKAGE}.")):
        return module
    default = module if module.startswith(_PUBLIC_PACKAGES) else PACKAGE
    return _RELEASED_IN.get(value.__qualname__.partition(".")[0], default)


def released(module: str, name: str) -> Any:
    """What a pickle of 0.1.0 means by one of our names, or None for any other name."""
    return resolve(f"{PACKAGE}:{name}") if _RELEASED_IN.get(name.split(".")[0]) == module else None


def resolve(reference: str) -> Any:
    """The object behind `module:qualified.name`."""
    module, _, name = reference.partition(":")
    found = import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def singleton_name(value: Any) -> tuple[str, str] | None:
    """Where a process has its own `value`: a copy of `random.random` would repeat its numbers."""
    if isinstance(value, MethodType | BuiltinMethodType):
        module, name = type(value.__self__).__module__, getattr(value, "__name__", "")
    else:
        module, name = _SINGLETONS.get(type(value).__name__, ("builtins", ""))
    if module in ("__main__", "builtins"):
        return None
    return (module, name) if getattr(sys.modules.get(module), name, None) is value else None


def reduce_reference(value: Any) -> Any:
    """How a pickler stores `value` if it is one of these objects; else `NotImplemented`."""
    if isinstance(value, type | FunctionType):
        name = value.__qualname__
        if "<" in name or not str(value.__module__).startswith(PACKAGE):
            return NotImplemented
        found = getattr(sys.modules.get(PACKAGE), name.partition(".")[0], None)
        if getattr(found, "__module__", None) != value.__module__:
            return NotImplemented
        reference = f"{PACKAGE}:{name}"
    elif singleton := singleton_name(value):
        reference = ":".join(singleton)
    else:
        return NotImplemented
    from pkgutil import resolve_name

    return resolve_name, (reference,)
