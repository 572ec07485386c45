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
FINDS_FILES = frozenset({"__file__", "__path__", "resources", "pkgutil", "pkg_resources"})
"""The names by which code finds the files beside it."""
MUTATOR = re.compile(
    r"(append|extend|insert|add|update|pop|popitem|remove|discard|clear|sort|reverse|fill|shuffle"
    r"|set\w*|fit\w*|partial_fit|load_\w+|merge_\w+|register|override|configure)_?"
)
"""The names of methods that are likely to change their object."""
_BUILDS_BY_NAME = frozenset({"instantiate", "get_class", "get_method", "get_object"})
_READS_CONFIG = frozenset({"compose", "load", "safe_load"})
_READS_DOCS = frozenset({"__doc__", "getdoc", "model_json_schema"})
_CHANGES_ITEM = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_ATTR")
_TAKES_NAMES = frozenset({"numexpr", "ne", "duckdb"})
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
    reads_docs: bool = False
    finds_files: bool = False
    mutates: bool = False
    """Whether it may change a value in place, or ask whether two are one object."""
    texts: set[str] = field(default_factory=set)
    """Its short literal texts, which may name code or a file."""

    @property
    def base_names(self) -> set[str]:
        return {text.rpartition("/")[2] for text in self.texts}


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
    names = {name for chain in chains for name in chain}
    # Hydra builds what a config file names, which the driver never sees.
    uses.any_module |= bool(names & _BUILDS_BY_NAME and names & _READS_CONFIG)
    uses.reads_docs |= "__doc__" in uses.texts or bool(names & _READS_DOCS)
    uses.finds_files = bool(names & FINDS_FILES) or ("files",) in uses.globals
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
        if deferred and code.co_name not in ("__init__", "__post_init__"):
            uses.mutates |= _mutates(op, ops[index - 1])
        if name == "LOAD_ATTR" and op.argval == "__doc__":
            uses.reads_docs = True
        elif name == "LOAD_CONST" and ops[index + 1].argval != "__doc__":
            texts = op.argval if type(op.argval) is tuple else (op.argval,)
            uses.texts.update(text for text in texts if type(text) is str and len(text) < 256)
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
    # Only the texts that are loaded, which a function's docstring is not.
    for op in ops:
        if op.opname == "LOAD_CONST" and type(op.argval) is str:
            uses.globals.update((name,) for name in _named_in(op.argval, code))


def _mutates(op: dis.Instruction, previous: dis.Instruction) -> bool:
    if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return bool(MUTATOR.fullmatch(op.argval))
    if op.opname == "IS_OP":
        return previous.opname != "LOAD_CONST"
    return op.opname in _CHANGES_ITEM or (op.opname == "BINARY_OP" and op.argrepr.endswith("="))


def _named_in(text: str, code: CodeType) -> list[str]:
    """The globals that a library takes from its caller's frame: pandas, numexpr, a formula."""
    names = []
    if "@" in text and not _QUERIES.isdisjoint(code.co_names):
        names += re.findall(r"@(\w+)", text)
    is_for_pandas = "eval" in code.co_names and not {"pd", "pandas"}.isdisjoint(code.co_names)
    if is_for_pandas or not _TAKES_NAMES.isdisjoint(code.co_names):
        names += re.findall(r"(?<![\w.])[^\W\d]\w*", text)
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
