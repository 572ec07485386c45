"""Checks the names of a job's variables, and how its script or function takes them."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import FunctionType

from batchyard.core.annotations import signature_of
from batchyard.core.spec import FileSpec, Shape, Variable
from batchyard.core.text import is_variable
from batchyard.runtime.process.script import ARRAY_SHELLS, PLAIN_SHELLS

_SHELLS_OWN = frozenset({
    "_", "BASH", "BASHOPTS", "BASHPID", "CDPATH", "COLUMNS", "DIRSTACK", "ENV", "EPOCHREALTIME",
    "EPOCHSECONDS", "EUID", "FUNCNAME", "GLOBIGNORE", "GROUPS", "HISTCMD", "HOME", "HOSTNAME",
    "IFS", "LANG", "LD_LIBRARY_PATH", "LD_PRELOAD", "LINENO", "LINES", "LOGNAME", "OLDPWD",
    "OPTARG", "OPTERR", "OPTIND", "PATH", "PIPESTATUS", "POSIXLY_CORRECT", "PPID", "PS1", "PS2",
    "PS4", "PWD", "RANDOM", "REPLY", "SECONDS", "SHELL", "SHELLOPTS", "SHLVL", "SRANDOM",
    "TMOUT", "TMPDIR", "UID", "USER", "CUDA_VISIBLE_DEVICES",
})  # fmt: skip
_OWN_PREFIXES = ("BASH_", "BATCHYARD_", "LC_")

Signature = tuple[tuple[str, Shape], ...]


@lru_cache(maxsize=256)
def script_faults(
    script: str, signature: Signature, env: tuple[tuple[str, str], ...], shell: str
) -> tuple[str, ...]:
    return (*_name_faults(signature, env), *_list_faults(script, signature, shell))


@lru_cache(maxsize=256)
def _name_faults(signature: Signature, env: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    faults = []
    taken = {name: "a name in env" for name, _ in env}
    for name, shape in signature:
        if not is_variable(name):
            faults.append(f"{name!r} cannot be a variable's name; use letters, digits and _")
            continue
        if name in _SHELLS_OWN or name.startswith(_OWN_PREFIXES):
            faults.append(f'"{name}" is one of the shell\'s own variables; choose another name')
        endings = {"one": (), "list": ("_file",), "dict": ("_file", "_keys", "_keys_file")}[shape]
        for ending in ("", *endings):
            this = f'the "{name}{ending}" that comes with "{name}"' if ending else f'"{name}"'
            if name + ending in taken:
                faults.append(f"{this} clashes with {taken[name + ending]}; rename one")
                break
            taken[name + ending] = this if ending else "another variable of that name"
    return tuple(faults)


def _list_faults(script: str, signature: Signature, shell: str) -> Iterator[str]:
    program = shell.split()[0].rpartition("/")[2]
    if program not in (*ARRAY_SHELLS, *PLAIN_SHELLS):
        return
    for name, shape in signature:
        if shape == "one" or not is_variable(name):
            continue
        if program in PLAIN_SHELLS and f"${{{name}[" in script:
            yield f'"{name}" is a list, and {program} has no arrays; read "${name}_file"'
        bare = rf"\$(?:{name}(?!\w)|\{{{name}(?![\w\[]))"
        if re.search(bare, script) and re.search(bare, _expanded_parts(script)):
            yield (
                f'"{name}" is a list, and "${name}" would be its first entry alone; '
                f'write "${{{name}[@]}}", or read "${name}_file"'
            )


def line_break_faults(script: str, variables: Sequence[Variable]) -> Iterator[str]:
    for variable in variables:
        if variable.shape != "one" and f"{variable.name}_file" in script:
            texts = [item.path if type(item) is FileSpec else str(item) for item in variable.items]
            if "\n" in "".join(texts):
                yield (
                    f'an entry of "{variable.name}" has a line break, so "${variable.name}_file" '
                    "would show it as two; use the array"
                )


def _expanded_parts(script: str) -> str:
    """The script without its comments, escapes and single-quoted text."""
    pieces = (
        r"""(?s)(<<-?\s*['"](\w+)['"].*?\n\s*\2\b)|\\.|"(?:\\.|[^"\\])*"|\B'[^']*'|(?<!\S)#[^\n]*"""
    )
    return re.sub(pieces, lambda m: re.sub(r"(?s)\\.", "", m[0]) if m[0][0] == '"' else " ", script)


_signature_faults: dict[object, tuple[str, ...]] = {}


def function_faults(
    function: Callable[..., object], count: int, names: tuple[str, ...]
) -> tuple[str, ...]:
    """Why `function` cannot be called with `count` arguments and these keywords."""
    if type(function) is not FunctionType:
        return _bind(function, count, names)
    defaults = len(function.__defaults__ or ()), *(function.__kwdefaults__ or ())
    key = (function.__code__, defaults, count, names)
    if key not in _signature_faults:
        if len(_signature_faults) > 1024:
            _signature_faults.clear()
        _signature_faults[key] = _bind(function, count, names)
    return _signature_faults[key]


def _bind(function: Callable[..., object], count: int, names: tuple[str, ...]) -> tuple[str, ...]:

    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        return (f'"{twice}" is used twice among its inputs, outputs and params',)
    try:
        # A decorator may supply arguments, so what it wraps is no guide.
        signature = signature_of(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return ()
    try:
        signature.bind(*range(count), **dict.fromkeys(names))
    except TypeError as error:
        step = "; arguments go after the function, or by name in params"
        return (f"its function cannot be called so: {error}{step * ('missing' in str(error))}",)
    return ()
