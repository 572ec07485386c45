"""Finds the user's modules without importing them, and indexes their top-level statements."""

import ast
import marshal
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import Any

from batchyard.core.call import Roots
from batchyard.runtime.pickles.pickling import is_loading
from batchyard.runtime.pickles.sources import stamp_of
from batchyard.runtime.pickles.untracked import is_user_file
from batchyard.runtime.process.trees import own_start
from batchyard.snapshot.source.bytecode import Chain, Import, bytecode_digest, uses_of
from batchyard.snapshot.source.syntax import (
    compiled,
    docstrings,
    is_inert,
    nested_code,
    parse,
    syntax_digest,
)

_DEFINITION = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_CONTAINER = ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp
_PYC_HEADER = 16
_CLOCK_SLACK = 1.0
NOT_LITERAL = object()
_DOTTED = re.compile(r"([^\W\d]\w*)(?:[.:]\w+)+")


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def at_import(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a statement, less the bodies of its functions."""
    yield node
    for name, value in ast.iter_fields(node):
        if name == "body" and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            continue
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from at_import(child)


def _quoted_names(annotation: ast.expr) -> Iterator[str]:
    """A model's field may name its class in quotes, which a library looks up later."""
    for node in ast.walk(annotation):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"(?<![\w.])\w+", node.value)


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that an import runs, with one imported name in each."""
    for node in body:
        if isinstance(node, ast.If) and ast.unparse(node.test) in (
            "__name__ == '__main__'",
            "'__main__' == __name__",
            "TYPE_CHECKING",
            "typing.TYPE_CHECKING",
        ):
            yield from _top_level(node.orelse)
        elif isinstance(node, ast.Import):
            yield from (ast.copy_location(ast.Import([name]), node) for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in node.names:
                yield ast.copy_location(ast.ImportFrom(node.module, [name], node.level), node)
        elif not is_inert(node):
            yield node


class Statement:
    """A top-level statement, and what it does when its module is imported."""

    def __init__(self, node: ast.stmt) -> None:
        self.node = node
        self.uses = uses_of(compiled([node]))
        self.changes: set[str] = set()
        """The names whose values it may change in place."""
        self.acts = False
        """Whether it is there for a call's effect."""
        self.calls = False
        """Whether it runs any code, which might fill a registry."""
        self.has_class = any(isinstance(part, ast.ClassDef) for part in at_import(node))
        for part in at_import(node):
            if isinstance(part, ast.Attribute | ast.Subscript):
                if not isinstance(part.ctx, ast.Load):
                    self.changes.add(_root(part))
            elif isinstance(part, ast.Expr) and not is_inert(part):
                called = part.value.func if isinstance(part.value, ast.Call) else None
                if isinstance(called, ast.Attribute):
                    self.changes.add(_root(called))
                else:
                    self.acts = True
            elif isinstance(part, ast.AnnAssign):
                self.uses.globals.update((name,) for name in _quoted_names(part.annotation))
            elif isinstance(part, ast.Call):
                self.calls = True
            elif isinstance(part, _DEFINITION):
                self.calls |= bool(part.decorator_list or getattr(part, "bases", None))

    @cached_property
    def digest(self) -> str:
        return syntax_digest(self.node)

    @cached_property
    def docs(self) -> str:
        return docstrings(self.node)

    @cached_property
    def literal(self) -> object:
        """The value that it assigns, if that is written out."""
        if isinstance(self.node, ast.Assign | ast.AnnAssign) and self.node.value:
            try:
                return ast.literal_eval(self.node.value)
            except (ValueError, TypeError):
                return NOT_LITERAL
        return NOT_LITERAL

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _DEFINITION)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)


class Module:
    """One of the user's modules, as its file was when it was first needed."""

    def __init__(self, name: str, path: str, source: bytes | None, folders: list[str] | None):
        self.name, self.path, self.source, self.folders = name, path, source, folders
        self.package = name if folders is not None else name.rpartition(".")[0]
        self.spec = getattr(sys.modules.get(name), "__spec__", None)
        self.stamp = stamp_of(path)
        self.broken = False
        try:
            self._body = parse(source or b"", path).body
            self.statements = [Statement(node) for node in _top_level(self._body)]
        except (SyntaxError, ValueError):
            # The job's own import reports it, if the job gets that far.
            self._body, self.statements, self.broken = [], [], True
        self.doc = ast.get_docstring(ast.Module(self._body, []), clean=False)
        self.binders: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for bound in statement.uses.binds | statement.changes:
                self.binders.setdefault(bound, []).append(statement)
        self.imports: list[Import] = [
            found for each in self.statements for found in each.uses.imports if not found.deferred
        ]
        self.effects = [each for each in self.statements if self._has_effect(each)]

    def _has_effect(self, statement: Statement) -> bool:
        """Whether it may matter to code that uses none of the names in it."""
        if statement.acts or (statement.uses.any_global and not statement.is_definition):
            return True
        return not all(
            isinstance(getattr(self.binders[name][0].node, "value", None), _CONTAINER)
            for name in statement.changes
        )

    @property
    def namespace(self) -> dict[str, Any] | None:
        """Its globals in this process, if they came from this very source."""
        loaded = sys.modules.get(self.name)
        if loaded is None or is_loading(loaded) or not self._is_current:
            return None
        return vars(loaded)

    @property
    def is_edited(self) -> bool:
        """Whether this process has imported it from an earlier source."""
        loaded = sys.modules.get(self.name)
        return loaded is not None and not is_loading(loaded) and not self._is_current

    @cached_property
    def _is_current(self) -> bool:
        if self.broken or self.source is None:
            return not self.broken
        loaded = sys.modules[self.name]
        code = compiled(self._body)
        header, cached = _cached_code(loaded)
        differs = cached is not None and cached.co_consts != code.co_consts
        functions = set(nested_code(code))
        present = [
            value.__code__
            for value in vars(loaded).values()
            if type(value) is FunctionType and value.__code__.co_filename == self.path
        ]
        if not differs and functions.issuperset(present):
            return True
        if "IPython.extensions.autoreload" in sys.modules and present:
            # It patches edited functions in place, with other line numbers and no new cache.
            if set(map(bytecode_digest, functions)).issuperset(map(bytecode_digest, present)):
                return True
        # The cache may be an old one that could not be replaced, and import hooks rewrite code.
        status = os.stat(self.path)
        if status.st_mtime > own_start() - _CLOCK_SLACK:
            return False
        # Python itself trusts the cache after an edit of the same size within one second.
        stamp = struct.pack("<II", int(status.st_mtime) & 0xFFFFFFFF, status.st_size)
        return not (differs and header.endswith(stamp))


def _cached_code(module: ModuleType) -> tuple[bytes, CodeType | None]:
    """The header and the code of the module's `.pyc` file."""
    try:
        with open(getattr(module, "__cached__", None) or "", "rb") as file:
            return file.read(_PYC_HEADER), marshal.loads(file.read())
    except (OSError, ValueError, EOFError):
        return b"", None


def _defines(module: Module, name: str) -> bool:
    return any(not each.is_import for each in module.binders.get(name, ()))


class Modules:
    """The user's modules by name. Each is read once."""

    def __init__(self) -> None:
        self._known: dict[str, Module | None] = {"__main__": None, "": None}
        self._on_path: tuple[list[str], set[str]] = ([], set())

    def get(self, name: str) -> Module | None:
        """The module, or None if it is installed, compiled or absent."""
        if name not in self._known:
            self._known[name] = self._read(name)
        return self._known[name]

    def drop_changed(self) -> None:
        """Read anew the modules that were imported, reloaded or patched since they were read."""
        is_patching = "IPython.extensions.autoreload" in sys.modules
        for name, module in list(self._known.items()):
            if module and (
                module.spec is not getattr(sys.modules.get(name), "__spec__", None)
                or (is_patching and module.stamp != stamp_of(module.path))
            ):
                del self._known[name]

    def named_by(self, texts: Iterable[str], *, whole: bool) -> Roots:
        """What texts such as "package.module.Class" name. A module counts `whole`, or is just run."""
        found = set()
        for text in texts:
            if ("." in text or ":" in text) and (match := _DOTTED.fullmatch(text)):
                if match[1] in sys.modules or match[1] in self._names_on_path():
                    if root := self._locate(*re.split("[.:]", text)):
                        found.add((root[0], root[1] or (() if whole else ("__name__",))))
        return frozenset(found)

    def _locate(self, name: str, *chain: str) -> tuple[str, Chain] | None:
        module = self.get(name)
        if module is None or not chain:
            return (name, ()) if module else None
        if module.folders and (inner := self._locate(f"{name}.{chain[0]}", *chain[1:])):
            return inner
        # "config.json" is a file's name, though config.py may import json.
        imports = [found for found in module.imports if found.alias in (chain[0], "*")]
        is_users = any(found.level or self.get(found.module) for found in imports)
        return (name, chain) if is_users or _defines(module, chain[0]) else None

    def _names_on_path(self) -> set[str]:
        """The first words of what lies in the user's folders on `sys.path`, to spare a search."""
        if self._on_path[0] != sys.path:
            folders = [os.path.abspath(folder) for folder in sys.path]
            folders = [f for f in folders if is_user_file(f) and os.access(f, os.R_OK | os.X_OK)]
            entries = (name for f in folders if os.path.isdir(f) for name in os.listdir(f))
            names = {name.removesuffix(".py") for name in entries}
            self._on_path = list(sys.path), names
        return self._on_path[1]

    def _read(self, name: str) -> Module | None:
        loaded = sys.modules.get(name)
        path: str | None
        if loaded is not None:
            attributes = getattr(loaded, "__dict__", {})
            path, search = attributes.get("__file__"), attributes.get("__path__")
        elif spec := self._find(name):
            path = spec.origin if spec.has_location else None
            search = spec.submodule_search_locations
        else:
            return None
        # A namespace package's path recomputes itself from its parent, which may not be loaded.
        search = getattr(search, "_path", search)
        folders = None if search is None else [os.path.abspath(folder) for folder in search]
        if not path:
            is_users = folders and all(map(is_user_file, folders))
            return Module(name, "", None, folders) if is_users else None
        if not path.endswith(".py") or not is_user_file(path):
            return None
        try:
            with open(path, "rb") as file:
                return Module(name, os.path.abspath(path), file.read(), folders)
        except OSError:
            return None

    def _find(self, name: str) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if parent:
            package = self.get(parent)
            if package is None or not package.folders:
                return None
            return PathFinder.find_spec(last, package.folders)
        for finder in sys.meta_path:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, None)):
                return spec
        return None
