"""Reads in the script's text which of the modules' values it assigns or changes.

Small values go to the job whatever is found here. The text decides for those that a job should
otherwise make for itself, such as a random generator, and for those that cannot be sent.
"""

import ast
import linecache
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from types import FrameType, ModuleType

from batchyard.runtime.pickles.untracked import is_user_file
from batchyard.snapshot.source.bytecode import MUTATOR, Chain
from batchyard.snapshot.source.imported import absolute
from batchyard.snapshot.source.modules import Module, Modules
from batchyard.snapshot.source.syntax import parse

_Named = type | ModuleType
_UNKNOWN = object()
_COMPUTED = ""


def _chain(node: ast.AST) -> Chain:
    if isinstance(node, ast.Attribute):
        return *_chain(node.value), node.attr
    if isinstance(node, ast.Subscript):
        return *_chain(node.value), "[]"
    if isinstance(node, ast.Call) and _chain(node.func) == ("vars",) and node.args:
        return *_chain(node.args[0]), "__dict__"
    return (node.id if isinstance(node, ast.Name) else "()",)


def _last_name(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr


def _names_in(node: ast.AST) -> Iterator[object]:
    for part in ast.walk(node):
        if isinstance(part, ast.Constant | ast.keyword):
            yield part.value if isinstance(part, ast.Constant) else part.arg


@dataclass
class _Found:
    assigned: set[tuple[Chain, str]] = field(default_factory=set)
    """Each owner with an attribute. A `global` name has no owner."""
    changed: set[Chain] = field(default_factory=set)
    mentioned: set[str] = field(default_factory=set)
    variables: set[object] = field(default_factory=set)
    """The names that it gives to `os.environ` to set."""
    sets_any_variable: bool = False
    used: set[str] = field(default_factory=set)
    """Those of `mentioned` that it does not only pass on, as it does a job's function."""
    imports: set[tuple[str, int]] = field(default_factory=set)
    """The modules that it may import, each with the level of a relative import."""

    def add(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            self.mentioned.add(_last_name(node))
        for child in [node.func] if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
            if isinstance(child, ast.Name | ast.Attribute):
                self.used.add(_last_name(child))
        if isinstance(node, ast.Import):
            self.imports.update((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = f"{node.module}." if node.module else ""
            self.imports.update((start + alias.name, node.level) for alias in node.names)
            self.used.update(alias.name for alias in node.names if alias.asname)
        if isinstance(node, ast.Global):
            self.assigned.update(((), name) for name in node.names)
        elif isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            self._change(_chain(node.value), node.attr)
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self._change(_chain(node.value))
            if _chain(node.value)[-1] == "environ":
                self.variables.update(_names_in(node.slice))
                self.sets_any_variable |= not isinstance(node.slice, ast.Constant)
        elif isinstance(node, ast.AugAssign):
            self._change(_chain(node.target))
        elif isinstance(node, ast.Call):
            self._call(_chain(node.func), node.args)
            if _chain(node.func)[-2:] in (("environ", "update"), ("environ", "setdefault")):
                self.variables.update(_names_in(node))
                self.sets_any_variable |= any(
                    not isinstance(a, ast.Constant) for a in node.args[:1]
                )
            elif _chain(node.func)[-1] == "run_line_magic":
                self.sets_any_variable |= not {"env", "dotenv"}.isdisjoint(_names_in(node))

    def _call(self, called: Chain, args: list[ast.expr]) -> None:
        texts = [a.value if isinstance(a, ast.Constant) else _COMPUTED for a in args[:2]]
        if called[-1] in ("setattr", "patch") and texts and "." in str(texts[0]):
            *owner, name = str(texts[0]).split(".")
            self._change(tuple(owner), name)
        elif (called[-1] == "setattr" or called[-2:] == ("patch", "object")) and len(args) > 1:
            self._change(_chain(args[0]), str(texts[1]))
        elif len(called) > 1 and MUTATOR.fullmatch(called[-1]):
            self._change(called[:-1])

    def _change(self, owner: Chain, attribute: str | None = None) -> None:
        if owner[0] in ("self", "cls"):
            return
        if owner[-1] == "__dict__":
            owner, attribute = owner[:-1], _COMPUTED
        self.changed.add(owner)
        if attribute is not None:
            self.assigned.add((owner, attribute))


@lru_cache(maxsize=4096)
def _scan(source: str | ast.AST) -> _Found:
    found = _Found()
    try:
        tree = parse(source, "") if isinstance(source, str) else source
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        found.add(node)
    return found


def _united(all_found: Iterable[_Found]) -> _Found:
    united = _Found()
    for found in all_found:
        united.assigned |= found.assigned
        united.changed |= found.changed
        united.mentioned |= found.mentioned
        united.variables |= found.variables
        united.sets_any_variable |= found.sets_any_variable
        united.used |= found.used
        united.imports |= found.imports
    return united


def _script_files() -> dict[str, str]:
    """The script and the user's files that are adding the job, each with its package."""
    main = vars(sys.modules["__main__"])
    files = {main.get("__file__"): main}
    frame: FrameType | None = sys._getframe()
    while frame:
        files[frame.f_code.co_filename] = frame.f_globals
        frame = frame.f_back
    return {
        f: names.get("__package__") or "" for f, names in files.items() if f and is_user_file(f)
    }


def _script_texts() -> Iterator[str]:
    """Those files, and a notebook's cells."""
    main = vars(sys.modules["__main__"])
    yield from ("".join(linecache.getlines(file)) for file in _script_files())
    yield from (cell for cell in main.get("_ih", ()) if isinstance(cell, str))
    if sys.argv[:1] == ["-c"] and len(sys.orig_argv) > len(sys.argv):
        yield sys.orig_argv[-len(sys.argv)]


def _resolved(chain: Chain) -> object:
    value: object = sys.modules["__main__"]
    for name in chain:
        try:
            value = object.__getattribute__(value, "__dict__")[name]
        except (AttributeError, KeyError):  # This goes round any `__getattr__` of the user's.
            return _UNKNOWN
    return value


@cache
def _first_environment() -> frozenset[bytes]:
    """Where the system does not tell, any variable may have been set since."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        return frozenset(file.read().split(b"\0"))
    return frozenset()


def _is_set_by_this_process(name: str) -> bool:
    text = os.environ.get(name)
    return text is not None and os.fsencode(f"{name}={text}") not in _first_environment()


class Assignments:
    """What the script may do to a module's values, itself or by calling the module's functions."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._reached: dict[Module | None, set[str]] = {}
        self._by_module: dict[Module | None, _Found] = {}

    @cached_property
    def _script(self) -> _Found:
        return _united(map(_scan, _script_texts()))

    def _found(self, module: Module | None) -> _Found:
        if module not in self._by_module:
            called = [
                _scan(each.node)
                for each in (module.statements if module else ())
                if each.is_definition and each.uses.binds & self._script.mentioned
            ]
            self._by_module[module] = _united([self._script, *called])
        return self._by_module[module]

    def assigns(
        self, module: Module | None, holder: object, name: str, *, surely: bool = False
    ) -> bool:
        """Whether it may give the attribute `name` of `holder` another value, or `surely` does."""
        holder_name = holder.__name__.rpartition(".")[2] if isinstance(holder, _Named) else ""
        for owner, attribute in self._found(module).assigned:
            if attribute not in (name, _COMPUTED):
                continue
            if not owner:
                is_match = module is not None and holder is sys.modules.get(module.name)
            elif (value := _resolved(owner)) is _UNKNOWN:
                is_match = (attribute == name, owner[-1] == holder_name).count(True) > surely
            else:
                is_match = value is holder
            if is_match:
                return True
        return False

    def changes(self, module: Module | None, name: str, value: object) -> bool:
        """Whether it may change what is inside `value`, which is called `name`."""
        found = self._found(module)
        if name in found.mentioned and any(
            attribute == _COMPUTED and _resolved(owner) is _UNKNOWN
            for owner, attribute in found.assigned
        ):
            return True
        return any(name in chain or _resolved(chain[:1]) is value for chain in found.changed)

    def variables(self, texts: set[str]) -> list[str]:
        """Those of `texts` that name an environment variable which it sets."""
        names = {text for text in texts if text in self._script.variables}
        set_here = {t for t in texts - names if t.isidentifier() and _is_set_by_this_process(t)}
        if set_here and (self._script.sets_any_variable or self._loads_dotenv()):
            names |= set_here
        return sorted(names)

    def _loads_dotenv(self) -> bool:
        return "load_dotenv" in self._script.mentioned or any(
            b"load_dotenv" in (module.source or b"") for module in self._imported
        )

    def changed_modules(self) -> list[str]:
        """The names of the user's modules in which it changes something."""
        values = (_resolved(c[:end]) for c in self._script.changed for end in range(1, len(c) + 1))
        names = {value.__name__ for value in values if isinstance(value, ModuleType)}
        return sorted(name for name in names if self._modules.get(name))

    @property
    def attributes(self) -> set[str]:
        """The names of those that it assigns, in any object."""
        return {attribute for _, attribute in self._script.assigned}

    def itself_mentions(self, names: list[str]) -> bool:
        """Whether all of `names` stand in it outside the functions that it only passes on."""
        if not self._script.mentioned.issuperset(names):
            return False
        found: set[str] = set()
        for text in _script_texts():
            with suppress(SyntaxError, ValueError):
                for node in parse(text, "").body:
                    is_plain = isinstance(node, ast.FunctionDef) and not node.decorator_list
                    if not is_plain or getattr(node, "name", "") in self._script.used:
                        found |= _scan(node).mentioned
        return found.issuperset(names)

    def gets_hold_of(self, module: Module | None, names: Iterable[object], *, surely: bool) -> bool:
        """Whether it, or any of the user's code that it runs, mentions one of `names` at all.

        Unless `surely`, a function that it only passes on counts too.
        """
        if not (self._script if surely else self._found(module)).mentioned.isdisjoint(names):
            return True
        if module not in self._reached:
            self._reached[module] = self._mentioned_by_what_runs(module)
        return not self._reached[module].isdisjoint(names)

    def _mentioned_by_what_runs(self, module: Module | None) -> set[str]:
        """The job runs the top level of `module` itself, but perhaps not that of the others."""
        names = set(self._script.used)
        definitions: dict[str, list[ast.stmt]] = {}
        for each in self._imported:
            for statement in each.statements:
                if statement.is_definition or not statement.calls:
                    for name in statement.uses.binds:
                        definitions.setdefault(name, []).append(statement.node)
                if each is not module and not statement.is_definition:
                    names |= _scan(statement.node).mentioned
        waiting = list(names)
        while waiting:
            for node in definitions.pop(waiting.pop(), ()):
                waiting += _scan(node).mentioned - names
                names |= _scan(node).mentioned
        return names

    @cached_property
    def _imported(self) -> list[Module]:
        """The user's modules that it has imported, itself or through others."""
        packages = {"", *_script_files().values()}
        waiting = [
            absolute(*each, package) for each in self._script.imports for package in packages
        ]
        seen, found = set(), []
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                waiting.append(name.rpartition(".")[0])
                if name in sys.modules and (module := self._modules.get(name)):
                    found.append(module)
                    imports = (each for s in module.statements for each in _scan(s.node).imports)
                    waiting += (absolute(*each, module.package) for each in imports)
        return found
