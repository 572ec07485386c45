"""Finds the defaults of methods and fields that a module computed as it was imported.

Their source stays the same when the file or variable that they were read from changes, so they
count by their values.
"""

import ast
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from batchyard.snapshot.objects.guards import contents
from batchyard.snapshot.settings import is_method, is_special
from batchyard.snapshot.source.modules import Module, at_import

_DECLARES = frozenset(
    """field Field ib attrib Factory PrivateAttr ConfigDict auto property Path object
    bool int float str tuple list dict set frozenset range""".split()  # noqa: SIM905
)
"""Calls whose result depends on their arguments alone."""
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _may_read(node: ast.stmt) -> bool:
    decorators = getattr(node, "decorator_list", [])
    for part in at_import(node):
        named = part.func if isinstance(part, ast.Call) else part
        name = getattr(named, "attr", None) or getattr(named, "id", None)
        if isinstance(part, ast.Call) and part not in decorators and name not in _DECLARES:
            return True
        if name in ("environ", "argv"):
            return True
    return False


def _held_by(function: Any, depth: int = 0) -> list[object]:
    """The defaults and closure variables of a method, and of what it wraps."""
    inner = [getattr(function, n, None) for n in ("__func__", "__wrapped__", "fget", "func")]
    held: list[object] = []
    if isinstance(function, FunctionType):
        held += [function.__defaults__, function.__kwdefaults__]
        held += map(contents, function.__closure__ or ())
    if depth < 8:
        held += [item for each in inner if each for item in _held_by(each, depth + 1)]
    return held


def _field(cls: type, name: str) -> Iterator[object]:
    """What the body of a class assigned to `name`, unless that is an ordinary attribute."""
    own = vars(cls)
    if name in own and not (is_special(name) or is_method(own[name])):
        return
    tables = ("__pydantic_fields__", "__private_attributes__", "__dataclass_fields__")
    fields = {key: each for table in tables for key, each in own.get(table, {}).items()}
    fields |= {each.name: each for each in own.get("__attrs_attrs__", ())}
    if name in fields:
        yield fields[name].default, list(getattr(fields[name], "metadata", ()))
    elif name in own.get("_member_map_", ()):
        yield own["_member_map_"][name]
    elif name in own and name != "__slots__":
        yield own[name]


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The definitions and assignments of a body, also those under `if`, `try` and `with`."""
    for node in body:
        yield node
        if not isinstance(node, _Function | ast.ClassDef):
            for child in ast.iter_child_nodes(node):
                if isinstance(child, ast.stmt | ast.ExceptHandler):
                    yield from _statements([child] if isinstance(child, ast.stmt) else child.body)


def computed_defaults(module: Module, value: Any) -> list[object]:
    """Those of a class or a cached function of `module`."""
    names = value.__qualname__.split(".")
    nodes = [each.node for each in module.binders.get(names[0], [])]
    if not isinstance(value, type):
        return _held_by(value) if any(map(_may_read, nodes)) else []
    for name in names:
        classes = [node for node in _statements(nodes) if isinstance(node, ast.ClassDef)]
        nodes = [inner for node in classes if node.name == name for inner in node.body]
    found: list[object] = []
    for node in _statements(nodes):
        if isinstance(node, _Function) and _may_read(node):
            found += _held_by(vars(value).get(node.name))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and _may_read(node):
            for part in ast.walk(node):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    found += _field(value, part.id)
    return found
