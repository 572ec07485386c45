"""Reads one environment of a `pixi.toml` into a recipe. The worker reads what a `pixi.lock` holds."""

import os
import tomllib
from typing import Any

import msgspec
from msgspec import Struct, field

from batchyard.core.errors import InvalidInput, nearest
from batchyard.core.fingerprint import digest
from batchyard.readers.text import MIB, decode, quoted, read_bytes, warn

from .recipes import Recipe, beside, package_of

_VIRTUAL = {"cuda": "__cuda", "libc": "__glibc", "linux": "__linux", "macos": "__osx"}


class _Channel(Struct):
    channel: str
    priority: int = 0


class _Package(Struct, forbid_unknown_fields=True):
    version: str = "*"
    build: str = ""
    channel: str = ""


class _Activation(Struct):
    env: dict[str, str] = {}
    scripts: list[str] = []


class _Table(Struct, rename="kebab"):
    """The whole file, its workspace, a feature or a target: they have much the same keys."""

    channels: list[str | _Channel] = []
    dependencies: dict[str, str | _Package] = {}
    pypi_dependencies: dict[str, str | dict[str, Any]] = {}
    pypi_options: dict[str, Any] = {}
    system_requirements: dict[str, str | dict[str, str]] = {}
    activation: _Activation = field(default_factory=_Activation)
    target: "dict[str, _Table]" = {}


class _Environment(Struct, rename="kebab"):
    features: list[str] = []
    no_default_feature: bool = False


class _Manifest(_Table):
    workspace: _Table | None = None
    project: _Table | None = None
    feature: dict[str, _Table] = {}
    environments: dict[str, list[str] | _Environment] = {}


def _text(label: str, root: str) -> str:
    return decode(read_bytes(os.path.join(root, label), label, 64 * MIB), label)


def read_pixi(label: str, environment: str, root: str) -> Recipe:
    """Raises `InvalidInput`."""
    environment = environment or "default"
    recipe = Recipe(f"{label}#{environment}", only_its_channels=True)
    recipe.is_solved = label.lower().endswith(".lock")
    lock = label if recipe.is_solved else os.path.join(os.path.dirname(label), "pixi.lock")
    if recipe.is_solved or os.path.exists(os.path.join(root, lock)):
        recipe.pixi_lock = (lock, environment, digest(_text(lock, root)))
    if not recipe.is_solved:
        text = _text(label, root)
        try:
            _add_manifest(recipe, msgspec.convert(tomllib.loads(text), _Manifest), label)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{label}: {error}") from None
    return recipe


def _add_manifest(recipe: Recipe, manifest: _Manifest, label: str) -> None:
    name = recipe.name.rpartition("#")[2]
    if not (workspace := manifest.workspace or manifest.project):
        raise ValueError("it has no [workspace], so it is no pixi manifest")
    known: dict[str, list[str] | _Environment] = {"default": [], **manifest.environments}
    if name not in known:
        hint = nearest(name, known) or f"; it has {', '.join(known)}"
        raise ValueError(f"there is no environment {quoted(name)}{hint}")
    chosen = known[name]
    chosen = _Environment(chosen) if isinstance(chosen, list) else chosen
    if unknown := [feature for feature in chosen.features if feature not in manifest.feature]:
        raise ValueError(f"there is no feature {quoted(unknown[0])}")
    tables = [manifest.feature[feature] for feature in chosen.features]
    tables += [] if chosen.no_default_feature else [manifest]
    channels = [
        _Channel(each) if isinstance(each, str) else each
        for table in (*tables, workspace)
        for each in table.channels
    ]
    ranked = sorted(channels, key=lambda each: -each.priority)
    recipe.channels = list(dict.fromkeys(beside(label, each.channel) for each in ranked))
    for table in (workspace, *reversed(tables)):
        _add_table(recipe, table, label)
    if not (recipe.specs or recipe.platform_pip):
        raise ValueError(f"the environment {quoted(name)} names no package")


def _add_table(recipe: Recipe, table: _Table, label: str) -> None:
    targets = {"": table} | table.target
    specs = [
        (selector, _spec(name, value))
        for selector, part in targets.items()
        for name, value in part.dependencies.items()
    ]
    for selector, spec in specs:
        # A target's version of a package replaces the general one.
        others = {s for s, other in specs if s and package_of(other) == package_of(spec)}
        recipe.specs.append((selector or "".join(f"!{other}" for other in sorted(others)), spec))
    for selector, part in targets.items():
        for name, value in part.pypi_dependencies.items():
            recipe.platform_pip.append((selector, _requirement(name, value, label)))
        scripts, variables = part.activation.scripts, part.activation.env
        plain = {n: text for n, text in variables.items() if "$" not in text and not selector}
        recipe.variables |= plain
        if selector[:3] != "win" and (left := [*scripts, *variables.keys() - plain.keys()]):
            warn(f"{label}: {quoted(left[0])} of [activation] is left out; put it in setup")
    options = table.pypi_options
    if index := options.get("index-url"):
        recipe.pip.lines.append(f"--index-url {index}")
    recipe.pip.lines += [f"--extra-index-url {url}" for url in options.get("extra-index-urls", ())]
    for links in options.get("find-links", ()):
        place = links.get("url") or _path(label, links.get("path", ""))
        recipe.pip.lines.append(f"--find-links {place}")
    for name, version in table.system_requirements.items():
        if name in _VIRTUAL:
            text = version if isinstance(version, str) else version.get("version", "")
            recipe.system[_VIRTUAL[name]] = text


def _path(label: str, path: str) -> str:
    path = os.path.normpath(os.path.join(os.path.dirname(label), path))
    return path if os.path.isabs(path) else f"./{path}"


def _spec(name: str, value: str | _Package) -> str:
    package = _Package(value) if isinstance(value, str) else value
    # A bare version is exact in pixi, as it is after a space in a spec.
    spec = f"{name} {package.version} {package.build}".strip()
    return f"{package.channel}::{spec}" if package.channel else spec


def _requirement(name: str, value: str | dict[str, Any], label: str) -> str:
    table = {"version": value} if isinstance(value, str) else value
    extras = f"[{','.join(table['extras'])}]" if table.get("extras") else ""
    if "git" in table:
        revision = table.get("rev") or table.get("tag") or table.get("branch")
        inside = f"#subdirectory={table['subdirectory']}" if "subdirectory" in table else ""
        return f"{name}{extras} @ git+{table['git']}{f'@{revision}' if revision else ''}{inside}"
    if "url" in table:
        return f"{name}{extras} @ {table['url']}"
    if "path" in table:
        return _path(label, table["path"]) + extras
    if "index" in table:
        raise ValueError(f"give the index of {quoted(name)} under [pypi-options]")
    return name + extras + ("" if table.get("version", "*") == "*" else table["version"])
