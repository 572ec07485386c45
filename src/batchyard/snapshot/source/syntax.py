"""Digests of normalised syntax: no comments, docstrings, positions or spelling of literals."""

import __future__

import ast
import copy
import linecache
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from types import CodeType

from batchyard.snapshot.source.bytecode import bytecode_digest, digest_of

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Described = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Module
_FUTURE = __future__.annotations.compiler_flag
_AWAIT = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def is_inert(node: object) -> bool:
    """Whether the statement does nothing: a docstring, `pass` or `...`."""
    return isinstance(node, ast.Pass) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    )


def _dump(node: object) -> str:
    if isinstance(node, ast.Constant):
        return hex(node.value) if type(node.value) is int else ascii(node.value)
    if isinstance(node, list):
        return f"[{','.join(_dump(item) for item in node if not is_inert(item))}]"
    if isinstance(node, ast.AST):
        # Empty fields are left out, since each Python adds some.
        fields = (
            f"{name}={_dump(value)}"
            for name, value in ast.iter_fields(node)
            if value is not None and value != []
        )
        return f"{type(node).__name__}({','.join(fields)})"
    return ascii(node)


def syntax_digest(node: ast.AST) -> str:
    """A digest of what `node` means.

    >>> syntax_digest(ast.parse("x = 0x10  # sixteen")) == syntax_digest(ast.parse("x=16"))
    True
    """
    return digest_of(_dump(node).encode())


def docstrings(node: ast.AST) -> str:
    """All those in `node`, each with the name of what it describes."""
    described = [part for part in ast.walk(node) if isinstance(part, _Described)]
    return ascii([(getattr(p, "name", ""), ast.get_docstring(p, clean=False)) for p in described])


@lru_cache(maxsize=1024)
def with_syntax(path: str, digest: str, with_docstrings: bool) -> str:
    """The SHA-256 `digest` of a module's file, and after a space each, those of what counts in it.

    For any other file, and for one that has changed since, it is `digest` alone.
    """
    if path.endswith(".py"):
        with suppress(OSError, SyntaxError, ValueError), open(path, "rb") as file:
            source = file.read()
            if sha256(source).hexdigest() == digest:
                tree = parse(source, path)
                digest += f" {syntax_digest(tree)}"
                if with_docstrings or re.search(b"__doc__|getdoc", source):
                    digest += f" {digest_of(docstrings(tree).encode())}"
    return digest


def parse(source: str | bytes, path: str) -> ast.Module:
    """The syntax tree, without the warnings that Python has given once already."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source, path)


def compiled(statements: list[ast.stmt], flags: int = 0) -> CodeType:
    """The code of some top-level statements, which may `await` as a notebook's do."""
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(
            ast.Module(statements, []), "", "exec", flags & _FUTURE | _AWAIT, dont_inherit=True
        )
    return code


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code of every function and class inside `code`."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


class _File:
    """A script or a cell, in which to look for the syntax of loaded functions."""

    def __init__(self, path: str) -> None:
        linecache.checkcache(path)
        try:
            self._body = parse("".join(linecache.getlines(path)), path).body
            self._code = set(nested_code(compiled(self._body)))
        except (SyntaxError, ValueError):
            self._body, self._code = [], set()
        self._functions: dict[tuple[int, str], list[tuple[_Function, ast.stmt]]] = {}
        for statement in self._body:
            for node in ast.walk(statement):
                if isinstance(node, ast.Lambda):
                    key = node.lineno, "<lambda>"
                elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    key = min(part.lineno for part in (node, *node.decorator_list)), node.name
                else:
                    continue
                self._functions.setdefault(key, []).append((node, statement))

    def find(self, code: CodeType) -> _Function | None:
        """The node that compiles to `code`, if the source still has it."""
        found = self._functions.get((code.co_firstlineno, code.co_name), [])
        if len(found) > 1:
            # Outer lambdas come first, so the last that fits is the innermost.
            fitting = [pair for pair in found if _spans(pair[0], code)]
            found = (fitting or [pair for pair in found if _does_the_same(pair[0], code)])[-1:]
        if not found:
            return None
        node, statement = found[0]
        # A notebook compiles each statement alone, which can give other instructions.
        if code in self._code or code in nested_code(compiled([statement], code.co_flags)):
            return node
        return None


def _spans(node: _Function, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return False
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    # Only `any`: the instructions that enter and leave may bear the whole lambda's position.
    return any(
        start <= (line, column) and (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    )


def _does_the_same(node: _Function, code: CodeType) -> bool:
    """For a lambda of a bare constant, to which Python 3.12 gives no position."""
    if not isinstance(node, ast.Lambda) or not isinstance(node.body, ast.Constant):
        return False
    *_, alone = nested_code(compiled([ast.copy_location(ast.Expr(node), node)]))
    return bytecode_digest(alone) == bytecode_digest(code)


class CodeDigests:
    """The digests of loaded functions' code. Each file is read once."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def of(self, code: CodeType) -> str:
        """Of its syntax; or of its bytecode, where no source compiles to it."""
        if code.co_filename not in self._files:
            self._files[code.co_filename] = _File(code.co_filename)
        node = self._files[code.co_filename].find(code)
        if node is None:
            return bytecode_digest(code)
        # Decorators and defaults have been evaluated, and count by their values.
        node = copy.copy(node)
        node.args = copy.copy(node.args)
        node.args.defaults, node.args.kw_defaults = [], []
        if not isinstance(node, ast.Lambda):
            node.decorator_list = []
        return syntax_digest(node)
