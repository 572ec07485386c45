"""Lists all that users may rely on, a line for each. `python surface.py > surface.txt` records it.

A release keeps every line of the releases before it. Adding one is a promise, so check that
the new file differs only by the names that you mean to add.
"""

import importlib
import inspect
import re
from pathlib import Path

import click
import msgspec

import batchyard
import batchyard.fleet
import batchyard.hail
from batchyard import backends, cli
from batchyard.core.options import OPTIONS
from batchyard.core.states import State
from batchyard.readers import batch_file, buckets

MADE_BY_US = ("Job", "JobFailed", "Output", "Run", "BashJob", "PythonJob", "BatchPoolFuture")
MADE_BY_US += ("PastBatch", "PastJob", "StartedRun", "Task", "InputResourceFile", "JobResourceFile")
NOT_PROMISED = ("Struct", "Generic")
HAIL_SUBMODULES = {
    "backend": "Backend LocalBackend ServiceBackend",
    "batch": "Batch",
    "batch_pool_executor": "BatchPoolExecutor BatchPoolFuture",
    "exceptions": "BatchException",
    "job": "BashJob Job PythonJob",
    "resource": "InputResourceFile JobResourceFile PythonResult Resource ResourceFile ResourceGroup",
    "utils": "concatenate plink_merge",
}
"""The names that Hail's users import from the modules that have them in Hail."""


def _parameters(place, function):
    yield f"{place}()"
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self":
            is_positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
            stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{place}({f'#{index} ' * is_positional}{stars}{each.name}{default})"


def _members(place, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("batchyard")]
    bases = [base.__name__ for base in kind.__mro__[1:-1] if base.__name__[0] != "_"]
    yield f"{place}: class({', '.join(name for name in bases if name not in NOT_PROMISED)})"
    for base in ours:
        for name in [*vars(base), *inspect.get_annotations(base)]:
            member = inspect.getattr_static(kind, name, None)
            is_special = name in ("__getitem__", "__truediv__", "__fspath__")
            is_special |= name == "__init__" and kind.__name__ not in MADE_BY_US
            if inspect.isfunction(member) and (is_special or name[0] != "_"):
                yield from _parameters(f"{place}.{name}", member)
            elif name[0] != "_":
                yield f"{place}.{name}"


def _names():
    public = {module: module.__all__ for module in (batchyard, batchyard.fleet, batchyard.hail)}
    for inner, names in HAIL_SUBMODULES.items():
        public[importlib.import_module(f"batchyard.hail.{inner}")] = names.split()
    for module, names in public.items():
        for name in names:
            thing = getattr(module, name)
            lines = _members if inspect.isclass(thing) else _parameters
            yield from lines(f"{module.__name__}.{name}", thing)


def _commands(command, place):
    yield place
    for parameter in command.params:
        if not getattr(parameter, "hidden", False):
            words = [*parameter.opts, *parameter.secondary_opts]
            yield from (f"{place} {word if word[0] == '-' else word.upper()}" for word in words)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            if not (inner := command.get_command(context, name)).hidden:
                yield from _commands(inner, f"{place} {name}")


def _settings():
    for backend in backends._BUILT_IN:
        kind = backends.backend_class(backend)
        refused = getattr(getattr(kind, "Provider", None), "foreign_settings", ())
        for field in msgspec.structs.fields(kind.Settings):
            if field.name not in refused:
                yield f"setting of {backend}: {field.name}"
    for scheme, names in buckets._SETTINGS.items():
        yield from (f"setting of {scheme} buckets: {name}" for name in names)


def _keys(schema):
    if isinstance(schema, dict):
        yield from (f"key of a batch file: {key}" for key in schema.get("properties", ()))
    for inner in schema.values() if isinstance(schema, dict) else schema:
        if isinstance(inner, dict | list):
            yield from _keys(inner)


def _variables():
    for page in Path(__file__).parents[2].glob("docs/**/*.md"):
        found = re.findall(r"`\$?(BATCHYARD_[A-Z_]+)\b", page.read_text())
        yield from (
            f"variable: {name}" for name in found if not re.search("_(LAPTOP|GCP|TEST)_", name)
        )


def surface():
    return {
        *_names(),
        *_commands(cli.main, "$ batchyard"),
        *_settings(),
        *_keys(batch_file.schema()),
        *_variables(),
        *(f"option: {name}" for name in OPTIONS),
        *(f"state: {state.value}" for state in State),
    }


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
