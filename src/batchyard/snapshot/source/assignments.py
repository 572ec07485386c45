"""Reads in the script's text which of the modules' values it assigns or changes.

Small values go to the job whatever is found here. The text decides for those that a job should
otherwise make for itself, such as a random generator, and for those that cannot be sent.
"""

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import FrameType, ModuleType

from batchyard.runtime.pickles.untracked import is_user_file
from batchyard.snapshot.source.bytecode import MUTATOR, Chain
from batchyard.snapshot.source.modules import Module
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

    def add(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            self.mentioned.add(node.id if isinstance(node, ast.Name) else node.attr)
        if isinstance(node, ast.Global):
            self.assigned.update(((), name) for name in node.names)
        elif isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            self._change(_chain(node.value), node.attr)
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self._change(_chain(node.value))
            if _chain(node.value)[-1] == "environ":
                self.variables.update(_names_in(node.slice))
        elif isinstance(node, ast.AugAssign):
            self._change(_chain(node.target))
        elif isinstance(node, ast.Call):
            self._call(_chain(node.func), node.args)
            if _chain(node.func)[-2:] in (("environ", "update"), ("environ", "setdefault")):
                self.variables.update(_names_in(node))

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
    return united


def _script_texts() -> Iterator[str]:
    """The script or the notebook's cells, and the user's files that are adding the job."""
    main = vars(sys.modules["__main__"])
    files = {main.get("__file__")}
    frame: FrameType | None = sys._getframe()
    while frame:
        files.add(frame.f_code.co_filename)
        frame = frame.f_back
    yield from ("".join(linecache.getlines(f)) for f in files if f and is_user_file(f))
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


class Assignments:
    """What the script may do to a module's values, itself or by calling the module's functions."""

    def __init__(self) -> None:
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
        return sorted(text for text in texts if text in self._script.variables)

    def mentions(self, module: Module | None, name: str) -> bool:
        """Whether it gets hold of something called `name` at all."""
        return name in self._found(module).mentioned
