"""What is known of particular libraries' values. No library is imported here."""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from operator import itemgetter
from typing import Any

from batchyard.runtime.pickles.pickling import Pickler
from batchyard.runtime.pickles.results import SCALARS

_ONLY_SHOWN = ("display", "print_changed_only", "mode.chained_assignment")
_CHUNK = 1 << 18
_action_of = itemgetter(0)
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


def _mock(value: Any) -> Any:
    """A mock makes a new one for each attribute that is asked for, so there is no end to it."""
    if any(base.__name__ == "NonCallableMock" for base in type(value).__mro__):
        raise TypeError("a mock cannot be copied")
    return NotImplemented


_REDUCERS: dict[str, Callable[[Any], Any]] = {
    "omegaconf.nodes": _config_node,
    "omegaconf.base": _config_metadata,
    "unittest.mock": _mock,
}


def reduce_value(value: Any) -> Any:
    """How to pickle and hash `value` where its own way is wrong for a job; else `NotImplemented`."""
    reducer = _REDUCERS.get(type(value).__module__)
    return reducer(value) if reducer else NotImplemented


class ValueWriter(Pickler):
    """Pickles the values that the script gives to jobs."""

    def reducer_override(self, value: Any) -> Any:
        reduced = reduce_value(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def _is_array(value: object) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__ == "ndarray"


def _without_noise(value: Any) -> Any:
    """`value`, or for hashing a copy without the parts that differ in every process."""
    kind = type(value)
    if kind.__module__ == "pydantic._internal._decorators" and hasattr(value, "cls_ref"):
        value = copy.copy(value)
        value.cls_ref = ""  # It holds the address of the class.
    elif _is_array(value) and value.dtype.names:
        # The gaps between aligned fields, as in scikit-learn's trees, hold whatever was there.
        records, value = value, value.copy("A")
        if not value.dtype.hasobject:
            value.ravel("K").view("u1")[:] = 0
            for name in value.dtype.names:
                value[name] = records[name]
    return value


class ArrayBytes:
    """Stands for `array.tobytes("A")`, and makes only a chunk of that at a time."""

    def __init__(self, array: Any) -> None:
        self._array = array.T if array.flags.fnc else array

    def __len__(self) -> int:
        return int(self._array.nbytes)

    def __iter__(self) -> Iterator[bytes]:
        array, step = self._array, _CHUNK // self._array.itemsize + 1
        items = array.reshape(-1) if array.flags.c_contiguous else array.flat
        return (items[start : start + step].tobytes() for start in range(0, array.size, step))


def reduce_for_hashing(value: Any) -> Any:
    """`value.__reduce_ex__(4)`, without noise, and without a copy of a large array's items."""
    if _is_array(value) and value.dtype.kind in "biufcmMSU" and value.ndim:
        if value.nbytes > _CHUNK:
            make, args, (version, _, dtype, _, _) = value[:0].__reduce_ex__(4)
            return make, args, (version, value.shape, dtype, value.flags.fnc, ArrayBytes(value))
    return _without_noise(value).__reduce_ex__(4)


def size_of(value: Any) -> int | None:
    """The bytes of an array or a polars table, which Python's own measures do not show."""
    kind = type(value)
    if hasattr(kind, "__array_interface__"):
        return int(getattr(value, "nbytes", 0))
    if kind.__module__.startswith("polars.") and hasattr(kind, "estimated_size"):
        return int(value.estimated_size())
    return None


def is_generator(value: object) -> bool:
    """Whether this is a random generator, of which copies would give every job the same numbers."""
    return any(
        base.__name__ in ("Random", "RandomState", "Generator", "BitGenerator")
        and base.__module__.startswith(("random", "numpy.random", "torch"))
        for base in type(value).__mro__
    )


def is_device(value: object) -> bool:
    """Whether this names a processor or GPU, which the job's machine may not have in common."""
    return type(value).__name__ in ("device", "Device") and not callable(value)


def is_salted(code: Any) -> bool:
    """Whether this is a `__hash__` from attrs, which writes a hash of this process into its code."""
    return code.co_name == "__hash__" and bool(code.co_filename.startswith("<attrs "))


def _logging(logging: Any) -> dict[str, Any]:
    root = logging.root
    # `logging` empties this cache when any level is set, so there is seldom a need to look at all.
    if (levels := root._cache.get(__name__)) is None:
        loggers = list(root.manager.loggerDict.items())
        levels = {name: each.level for name, each in loggers if getattr(each, "level", 0)}
        levels[""] = root.level
        root._cache[__name__] = levels
    handler: tuple[int, object] = (logging.WARNING, None)
    if root.handlers:
        style = root.handlers[0].formatter
        is_plain = type(style) is logging.Formatter and type(style._style) is logging.PercentStyle
        level = min(each.level for each in root.handlers)
        handler = (level, (style._fmt, style.datefmt) if is_plain else None)
    return {"levels": levels, "disable": root.manager.disable, "handler": handler}


def _differing(present: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    if present == defaults:
        return {}
    changed = {name: value for name, value in present.items() if value != defaults.get(name)}
    return {name: value for name, value in changed.items() if type(value) in SCALARS}


def _numpy(numpy: Any) -> dict[str, Any]:
    modes = numpy.geterr()
    return (
        {name: mode for name, mode in modes.items() if mode == "raise"}
        if "raise" in modes.values()
        else {}
    )


@cache
def _pandas_defaults(config: Any, group: str) -> dict[str, Any]:
    options = config._registered_options.items()
    return {key.partition(".")[2]: each.defval for key, each in options if key.startswith(group)}


def _pandas(pandas: Any) -> dict[str, Any]:
    config, found = pandas._config.config, {}
    for group in ("mode", "future", "compute"):
        changed = _differing(config._global_config.get(group, {}), _pandas_defaults(config, group))
        for name, value in changed.items():
            found[f"{group}.{name}"] = value
    return found


def _sklearn(sklearn: Any) -> dict[str, Any]:
    return _differing(sklearn.get_config(), sklearn._config._global_config)


def _decimal(decimal: Any) -> dict[str, Any]:
    context = decimal.getcontext()
    present = {"prec": context.prec, "rounding": context.rounding}
    return _differing(present, {"prec": 28, "rounding": decimal.ROUND_HALF_EVEN})


def _mpmath(mpmath: Any) -> dict[str, Any]:
    return _differing({"prec": mpmath.mp.prec}, {"prec": 53})


def _warnings(warnings: Any) -> dict[str, Any]:
    """The filters up to the last that makes an error of a warning. No other changes a result."""
    if "error" not in map(_action_of, warnings.filters):
        return {}
    count = 0
    for number, each in enumerate(warnings.filters, 1):
        if each[0] == "error" and each[2].__module__ != "pytest":  # It adds some for itself.
            count = number
    filters = [
        (action, message, f"{category.__module__}.{category.__qualname__}", module, line)
        for action, message, category, module, line in warnings.filters[:count]
    ]
    return {"first": filters} if filters else {}


_GETTERS = {
    "decimal": _decimal,
    "logging": _logging,
    "mpmath": _mpmath,
    "numpy": _numpy,
    "pandas": _pandas,
    "sklearn": _sklearn,
    "warnings": _warnings,
}
NOT_SENT = {
    "matplotlib": ("savefig", "rcParams style.use rc set_theme set_style set_context set_palette"),
    "torch": (
        "torch nn",
        "set_default_dtype set_default_device set_default_tensor_type use_deterministic_algorithms "
        "set_float32_matmul_precision backends.cudnn allow_tf32",
    ),
    "jax": ("jax jnp", "jax.config.update"),
    "keras": ("keras tf tensorflow", "set_floatx set_global_policy enable_op_determinism"),
    "xarray": ("xarray xr", "set_options"),
    "numpy": ("array2string array_repr array_str", "set_printoptions"),
    "pandas": ("to_string to_html to_latex", "options.display set_option"),
    "locale": ("locale strftime strptime", "setlocale"),
}
"""By library: the names in code that depends on its settings, and the names that change them."""


def library_settings() -> dict[str, dict[str, Any]]:
    """What the script has set in the libraries that `runtime.pickles.settings` can set in a job."""
    found = {}
    for name, getter in _GETTERS.items():
        if library := sys.modules.get(name):
            try:
                settings = getter(library)
            except AttributeError:
                continue  # It is still being imported, or is a module of the user's with that name.
            if settings:
                found[name] = settings
    return found


def settings_that_count(settings: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Those that may change a result, and not only what is printed."""
    kept = {
        library: {name: value for name, value in values.items() if name not in _ONLY_SHOWN}
        for library, values in settings.items()
        if library != "logging"
    }
    return {library: values for library, values in kept.items() if values}
