"""Reads a code object: which names and imports it uses, and its digest when there is no source."""

import dis
import hashlib
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

Chain = tuple[str, ...]
"""A name and the attributes taken from it: `helpers.io.read` has three links."""

_LOOKS_UP_GLOBALS = frozenset({"globals", "eval", "exec"})
_LOOKS_UP_MODULES = frozenset({"import_module", "__import__", "resolve_name"})
# Loading a pickle imports whatever classes it names.
_FINDS_MODULES = frozenset(
    {("sys", "modules"), ("pickle", "loads")}
    | {(library, "load") for library in ("pickle", "cloudpickle", "dill", "joblib", "torch")}
)
_QUERIES = frozenset({"query", "eval"})
_FORMULA = r"[\w\s.,()+]*~\s*[\w(]"
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_LOCAL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_IS_FUNCTION = 1  # CO_OPTIMIZED


def digest_of(data: bytes) -> str:
    """A short digest.

    >>> len(digest_of(b""))
    32
    """
    return hashlib.sha256(data).hexdigest()[:32]


@dataclass(frozen=True)
class Import:
    """One name that an import statement binds."""

    level: int
    module: str
    """The module that is run."""
    base: str
    """The module that `alias` stands for, or from which `chain` is taken."""
    chain: Chain
    alias: str
    deferred: bool
    """Whether it stands in a function."""


@dataclass
class Uses:
    """What a code object and those nested in it refer to."""

    globals: set[Chain] = field(default_factory=set)
    locals: set[Chain] = field(default_factory=set)
    imports: list[Import] = field(default_factory=list)
    binds: set[str] = field(default_factory=set)
    """The globals that it assigns or deletes, outside functions."""
    any_global: bool = False
    """Whether it may look up a global by a computed name."""
    any_module: bool = False
    """Whether it may look up a module by a computed name."""
    own_module: bool = False
    """Whether it may get hold of the script or module that it stands in."""


def uses_of(code: CodeType) -> Uses:
    """The names and imports that `code` uses.

    >>> uses_of(compile("a.b.c(1)", "", "eval")).globals
    {('a', 'b', 'c')}
    """
    uses = Uses()
    _scan(code, uses, deferred=False, top=True)
    uses.any_global = any(
        chain[0] in _LOOKS_UP_GLOBALS or "f_globals" in chain or "__globals__" in chain
        for chain in uses.globals
    )
    if uses.any_global:
        uses.locals.update((found.alias,) for found in uses.imports if found.deferred)
    chains = uses.globals | uses.locals
    uses.any_module = any(
        not _LOOKS_UP_MODULES.isdisjoint(chain) or chain[:2] in _FINDS_MODULES for chain in chains
    )
    uses.own_module = any(found.module == "__main__" for found in uses.imports) or (
        any(chain[:2] == ("sys", "modules") for chain in chains)
        and (("__name__",) in chains or "__main__" in code.co_consts)
    )
    return uses


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname not in ("EXTENDED_ARG", "NOP")]


def _scan(code: CodeType, uses: Uses, *, deferred: bool, top: bool) -> None:
    deferred = deferred or bool(code.co_flags & _IS_FUNCTION)
    ops = _instructions(code)
    for index, op in enumerate(ops):
        name = op.opname
        if name in _LOADS_GLOBAL:
            uses.globals.add((op.argval, *_attributes(ops, index + 1)))
        elif name in _LOADS_LOCAL or "LOAD_FAST" in name:
            # Since 3.13 one instruction may handle two variables, and also loads bare cells.
            *others, last = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            if name.startswith("LOAD"):
                uses.locals.update((other,) for other in others)
            if name in _LOADS_LOCAL or last not in code.co_cellvars + code.co_freevars:
                uses.locals.add((last, *_attributes(ops, index + 1)))
        elif name == "IMPORT_NAME":
            uses.imports += _imports(ops, index, deferred)
        elif not top and name in ("STORE_NAME", "STORE_GLOBAL"):
            # What is imported into a class or a global is used by code that is not this.
            if ops[index - 1].opname in ("IMPORT_NAME", "IMPORT_FROM", "POP_TOP"):
                uses.locals.add((op.argval,))
        elif top and name in ("STORE_NAME", "DELETE_NAME", "STORE_GLOBAL"):
            uses.binds.add(op.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, uses, deferred=deferred, top=False)
        elif type(constant) is str:
            uses.globals.update((name,) for name in _named_in(constant, code))


def _named_in(text: str, code: CodeType) -> list[str]:
    """The globals that a library takes from its caller's frame: pandas, or a model's formula."""
    names = []
    if "@" in text and not _QUERIES.isdisjoint(code.co_names):
        names += re.findall(r"@(\w+)", text)
    if "~" in text and re.match(_FORMULA, text):
        names += re.findall(r"(?<![\w.])(\w+)(?:\.\w+)*\(", text)
    own = code.co_varnames + code.co_cellvars + code.co_freevars
    return [name for name in names if name not in own]


def _attributes(ops: list[dis.Instruction], index: int) -> Iterator[str]:
    while index < len(ops) and ops[index].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        yield ops[index].argval
        index += 1


def _imports(ops: list[dis.Instruction], index: int, deferred: bool) -> Iterator[Import]:
    level, names, module = (op.argval for op in ops[index - 2 : index + 1])
    aliases = (
        op.argval[0] if isinstance(op.argval, tuple) else op.argval
        for op in ops[index:]
        if op.opname.startswith("STORE_")
    )
    if names == ("*",):
        yield Import(level, module, module, (), "*", deferred)
    elif names:
        for name in names:
            yield Import(level, module, module, (name,), next(aliases), deferred)
    else:
        base = module if ops[index + 1].opname == "IMPORT_FROM" else module.partition(".")[0]
        yield Import(level, module, base, (), next(aliases), deferred)


def bytecode_digest(code: CodeType) -> str:
    """A digest of what `code` does, without its lines, file or docstring."""
    ops = _instructions(code)
    offsets = [op.offset for op in ops]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    rows: list[object] = [counts, code.co_flags & 0x3AC, code.co_varnames, code.co_freevars]
    for op, following in zip(ops, [*ops[1:], ops[-1]], strict=True):
        if following.opname == "STORE_NAME" and following.argval in ("__doc__", "__firstlineno__"):
            continue
        if op.opcode in dis.hasjrel:
            rows.append((op.opname, bisect_left(offsets, op.argval)))
        elif op.opcode in dis.hasconst and op.arg is not None:
            rows.append((op.opname, _constant(code.co_consts[op.arg])))
        else:
            rows.append((op.opname, op.argrepr or op.arg))
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        rows.append([bisect_left(offsets, at) for at in (entry.start, entry.end, entry.target)])
    return digest_of(ascii(rows).encode())


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return bytecode_digest(value)
    if isinstance(value, frozenset):
        return f"{{{sorted(map(_constant, value))}}}"
    if isinstance(value, tuple):
        return f"({list(map(_constant, value))})"
    return hex(value) if type(value) is int else repr(value)
