"""What is known of particular libraries' values. No library is imported here."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

_CUSTOM_RESOLVER = re.compile(r"\$\{\s*(?!oc\.)[\w.]+\s*:")


def _with_state(value: Any, **changes: object) -> Any:
    make, args, state, *rest = value.__reduce_ex__(4)
    return make, args, state | changes, *rest


def _config_node(node: Any) -> Any:
    """A resolver such as Hydra's `${now:...}` is registered in the script alone, so it runs here."""
    text = getattr(node, "_val", None)
    if not (isinstance(text, str) and _CUSTOM_RESOLVER.search(text)):
        return NotImplemented
    resolved = node._maybe_dereference_node(throw_on_resolution_failure=False)
    if resolved is None:
        return NotImplemented
    value = resolved._value()
    return _with_state(node, _val=value.replace("${", "\\${") if type(value) is str else value)


def _config_metadata(metadata: Any) -> Any:
    """Hydra leaves the time of the run in the resolvers' cache of every config."""
    if not getattr(metadata, "resolver_cache", None):
        return NotImplemented
    return _with_state(metadata, resolver_cache=defaultdict(dict))


_REDUCERS: dict[str, Callable[[Any], Any]] = {
    "omegaconf.nodes": _config_node,
    "omegaconf.base": _config_metadata,
}


def reduce_value(value: Any) -> Any:
    """How to pickle and hash `value` where its own way is wrong for a job; else `NotImplemented`."""
    reducer = _REDUCERS.get(type(value).__module__)
    return reducer(value) if reducer else NotImplemented


def without_noise(value: Any) -> Any:
    """`value`, or for hashing a copy without the parts that differ in every process."""
    kind = type(value)
    if kind.__module__ == "pydantic._internal._decorators" and hasattr(value, "cls_ref"):
        value = copy.copy(value)
        value.cls_ref = ""  # It holds the address of the class.
    elif kind.__module__ == "numpy" and kind.__name__ == "ndarray" and value.dtype.names:
        # The gaps between aligned fields, as in scikit-learn's trees, hold whatever was there.
        records, value = value, value.copy("A")
        if not value.dtype.hasobject:
            value.ravel("K").view("u1")[:] = 0
            for name in value.dtype.names:
                value[name] = records[name]
    return value


def size_of(value: Any) -> int | None:
    """The bytes of an array or a polars table, which Python's own measures do not show."""
    kind = type(value)
    if hasattr(kind, "__array_interface__"):
        return int(getattr(value, "nbytes", 0))
    if kind.__module__.startswith("polars.") and hasattr(kind, "estimated_size"):
        return int(value.estimated_size())
    return None


def is_salted(code: Any) -> bool:
    """Whether this is a `__hash__` from attrs, which writes a hash of this process into its code."""
    return code.co_name == "__hash__" and bool(code.co_filename.startswith("<attrs "))
