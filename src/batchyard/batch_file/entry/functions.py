"""Finds the function that `python: module:function` names, and fits text to its annotations."""

import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from batchyard.batch_file.names.patterns import RowFault
from batchyard.core.annotations import signature_of
from batchyard.core.errors import nearest
from batchyard.core.options import parse_flag
from batchyard.readers.text import quoted

_READERS: dict[str, Callable[[str], object]] = {"int": int, "float": float, "bool": parse_flag}


class NamedFunction:
    """Raises LookupError, with the cause, when there is no such function."""

    def __init__(self, reference: str, root: str) -> None:
        self.function = _find(reference, root)
        try:
            every = list(signature_of(self.function).parameters.values())
        except (TypeError, ValueError):
            every = []
        named = [p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.parameters = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self._annotations = {p.name: _simple_type(p.annotation) for p in named}

    def fitted(self, name: str, value: Any) -> Any:
        """`value`, as a number or truth value if the parameter is annotated as one."""
        kind, optional = self._annotations.get(name, ("", False))
        if isinstance(value, list) and kind:
            return [self.fitted(name, item) for item in value]
        if not kind or not isinstance(value, str):
            return value
        try:
            return None if optional and not value else _READERS[kind](value)
        except ValueError:
            raise RowFault(
                f"the function takes {quoted(name)} as {kind}, which {quoted(value)} is not"
            ) from None


def _simple_type(annotation: object) -> tuple[str, bool]:
    # By its spelling, so that annotations kept as text need not be evaluated.
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    match = re.fullmatch(r"(Optional\[)?(?:[lL]ist\[)?(int|float|bool)\]*( \| None)?", text)
    return (match[2], bool(match[1] or match[3])) if match else ("", False)


def _find(reference: str, root: str) -> Callable[..., Any]:
    where, _, name = reference.strip().rpartition(":")
    if not where or not name:
        raise LookupError(f"{quoted(reference)} must be module:function, as in analysis:summarise")
    folder, module_name = root, where
    if where.endswith(".py"):
        folder, module_name = os.path.split(os.path.normpath(os.path.join(root, where[:-3])))
    if folder not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    own_file = os.path.join(folder, *module_name.split(".")) + ".py"
    try:
        found: Any = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(
            f"{error.name}."
        ):
            raise LookupError(
                f"there is no module {quoted(where)} beside the batch file or among those installed"
            ) from None
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == own_file]
        line = f" at its line {frames[-1].lineno}" if frames else ""
        cause = quoted(f"{type(error).__name__}: {error}", 300)
        raise LookupError(f"importing {quoted(where)} failed{line}: {cause}") from error
    loaded = getattr(found, "__file__", None) or ""
    if os.path.isfile(own_file) and os.path.realpath(loaded) != os.path.realpath(own_file):
        raise LookupError(f"another module is already called {quoted(module_name)}; rename yours")
    for part in name.split("."):
        if not hasattr(found, part):
            raise LookupError(f"{quoted(where)} has no {quoted(name)}{nearest(part, dir(found))}")
        found = getattr(found, part)
    if not callable(found):
        raise LookupError(f"{quoted(reference)} is not a function")
    return found  # type: ignore[no-any-return]
