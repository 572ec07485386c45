"""Notices keywords of `Batch.python` that were probably meant for the function."""

import warnings
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from types import FunctionType

from batchyard.core.annotations import signature_of
from batchyard.core.options import OPTIONS


def _parameters(function: Callable[..., object]) -> dict[str, int | None]:
    """Those that can be given by name, with their positions. `**` stands for any other name."""
    try:
        parameters = signature_of(function).parameters.values()
    except (TypeError, ValueError):
        return {"**": None}
    return {
        "**" if each.kind is each.VAR_KEYWORD else each.name: (
            place if each.kind is each.POSITIONAL_OR_KEYWORD else None
        )
        for place, each in enumerate(parameters)
        if each.kind not in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL)
    }


@lru_cache(maxsize=256)
def _known_parameters(function: FunctionType) -> dict[str, int | None]:
    return _parameters(function)


def _as_params(name: str) -> str:
    return f'to give it to the function, write params={{"{name}": ...}}'


def with_hints(function: Callable[..., object], causes: list[str], is_task: bool) -> list[str]:
    """The faults in a job's options, where each unknown option says how to pass an argument."""
    parameters = _parameters(function)
    hinted = []
    for cause in causes:
        start, _, rest = cause.partition('"')
        name, _, hint = rest.partition('"')
        if start == "there is no option " and is_task:
            if name in parameters or name == "params" or not hint:
                cause = f'{start}"{name}"; the function\'s arguments go in the call of the task'
        elif start == "there is no option " and (name in parameters or not hint):
            cause = f'{start}"{name}"; {_as_params(name)}'
        elif start == "there is no option " and "**" in parameters:
            cause += f" Or, {_as_params(name)}"
        hinted.append(cause)
    return hinted


def warn_of_shadowing(
    function: Callable[..., object], options: Collection[str], count: int, *named: object
) -> None:
    """Warn of options that are also parameters, unless `count` arguments or `named` fill those."""
    if type(function) is FunctionType and not function.__closure__:
        parameters = _known_parameters(function)
    else:
        parameters = _parameters(function)
    for name in options:
        if name in parameters and name in OPTIONS:
            is_passed = (place := parameters[name]) is not None and place < count
            if not is_passed and not any(isinstance(n, Mapping) and name in n for n in named):
                label = getattr(function, "__name__", "the function")
                warnings.warn(
                    f'"{name}" is taken as an option of the job, and {label} does not get it as '
                    f"its parameter of that name; {_as_params(name)}",
                    stacklevel=3,
                )
