"""Reads the option `conda` into a recipe: what an environment is to hold, before it is solved."""

import os
import re

from msgspec import Struct, field

from batchyard.core.errors import InvalidInput, nearest
from batchyard.core.fingerprint import digest
from batchyard.core.provisions import environment_file
from batchyard.core.spelling import resembles
from batchyard.core.text import is_variable
from batchyard.readers.nodes import Faults, Node
from batchyard.readers.text import quoted

from .requirements_file import Requirements, add_line

_KEYS = ("name", "channels", "dependencies", "variables", "prefix", "platforms", "category")


class Recipe(Struct):
    """It is for one platform at a time only through `specs_for` and `pip_for`."""

    name: str
    """In the lock file and in messages. It has no host."""
    specs: list[tuple[str, str]] = []
    """Each with the platforms that it is for: "", "unix", "linux", "osx", one platform, or
    such words each after a "!", for all but those."""
    channels: list[str] = []
    only_its_channels: bool = False
    pip: Requirements = field(default_factory=Requirements)
    platform_pip: list[tuple[str, str]] = []
    variables: dict[str, str] = {}
    system: dict[str, str] = {}
    """The versions of virtual packages, such as `__cuda`."""
    pixi_lock: tuple[str, str, str] | None = None
    """Its path, the environment's name in it, and a digest of its text."""
    is_solved: bool = False
    """Whether `pixi_lock` is all that there is, and not only the versions to prefer."""
    python: str = ""
    """The minor version that it must have, for Python jobs."""

    @property
    def digest(self) -> str:
        """Of all that solving depends on. A channel counts by its name, wherever it is."""
        specs = sorted((selector, without_host(spec)) for selector, spec in self.specs)
        pip = [line for line in self.pip.lines if not line.startswith("-") or line == "--pre"]
        pips = (sorted(pip), self.pip.constraints, self.platform_pip)
        channels = list(map(channel_name, self.channels))
        pixi = self.pixi_lock and self.pixi_lock[1:]
        return digest((specs, channels, pips, self.system, pixi, self.python))[:16]

    def specs_for(self, platform: str) -> list[str]:
        return _chosen(self.specs, platform)

    def pip_for(self, platform: str) -> Requirements:
        lines = [*self.pip.lines, *_chosen(self.platform_pip, platform)]
        return Requirements(lines, self.pip.constraints)


def _chosen(pairs: list[tuple[str, str]], platform: str) -> list[str]:
    selectors = ("", "unix", platform.partition("-")[0], platform)
    return [
        text
        for selector, text in pairs
        if selector in selectors
        or (selector[0] == "!" and set(selector[1:].split("!")).isdisjoint(selectors))
    ]


def channel_name(channel: str) -> str:
    """The same for a channel's name, its folder and its address on any mirror.

    >>> channel_name("https://me:pw@example.org/t/token/lab/"), channel_name("lab/label/dev")
    ('lab', 'lab/label/dev')
    """
    path = re.sub(r"^\w+://[^/]*|/t/[^/]+(?=/|$)|\?.*", "", channel)
    parts = path.strip("/").split("/")
    return "/".join(parts[-3:] if parts[-2:-1] == ["label"] else parts[-1:]) or "channel"


def split_channel(spec: str) -> tuple[str, str]:
    """
    >>> split_channel("bioconda/noarch::multiqc"), split_channel("bwa")
    (('bioconda', 'multiqc'), ('', 'bwa'))
    """
    channel, _, rest = spec.rpartition("::")
    return re.sub(r"/(noarch|(linux|osx)-\w+)$", "", channel), rest


def without_host(spec: str) -> str:
    channel, rest = split_channel(spec)
    return f"{channel_name(channel)}::{rest}" if channel else rest


def package_of(spec: str) -> str:
    return re.split(r"[^\w.-]", split_channel(spec)[1])[0].lower()


def beside(label: str, channel: str) -> str:
    """A channel that a file gives as a relative path, as a path from the project's folder."""
    return os.path.join(".", os.path.dirname(label), channel) if channel[:1] == "." else channel


def read_recipe(written: tuple[str, ...], root: str) -> Recipe:
    """Raises `InvalidInput`."""
    if not (file := environment_file(written[0])):
        name = ", ".join(sorted(map(without_host, written)))
        return Recipe(name, [("", spec) for spec in written])
    path, environment = file
    label = os.path.normpath(os.path.expanduser(path))
    if os.path.isabs(label) and label.startswith(f"{root}/"):
        label = os.path.relpath(label, root)
    if label.lower().endswith((".toml", ".lock")):
        from .pixi import read_pixi

        return read_pixi(label, environment, root)
    return _read_environment_file(label, root)


def _read_environment_file(label: str, root: str) -> Recipe:
    from batchyard.readers.yaml_tree import read_yaml

    faults, recipe = Faults(label), Recipe(label)
    top = read_yaml(os.path.join(root, label), faults).value
    if not isinstance(top, dict) or "dependencies" not in top:
        raise faults.fatal(0, 'it has no "dependencies", so it is no conda environment')
    for key in top.keys() - _KEYS:
        if resembles(key, _KEYS):
            faults.add(top[key].line, f"unknown key {quoted(key)}{nearest(key, _KEYS)}")

    def items(node: Node | None, what: str) -> list[Node]:
        if node and not isinstance(node.value, list | None):
            faults.add(node.line, f'{what} must be a list, with "- " before each item')
        return node.value if node and isinstance(node.value, list) else []

    def texts(nodes: list[Node], what: str) -> list[tuple[str, int]]:
        for node in nodes:
            if not isinstance(node.value, str | None):
                faults.add(node.line, f"each of {what} must be one line of text")
        return [
            (str(n.value).strip(), n.line) for n in nodes if n.value and isinstance(n.value, str)
        ]

    for channel, _ in texts(items(top.get("channels"), "channels"), "the channels"):
        if channel == "nodefaults":
            recipe.only_its_channels = True
        else:
            recipe.channels.append(beside(label, channel))
    for item in items(top["dependencies"], "dependencies"):
        for key, node in item.value.items() if isinstance(item.value, dict) else [("", item)]:
            if key == "pip":
                for line, number in texts(items(node, "pip"), "pip's requirements"):
                    add_line(recipe.pip, line, (label, number), root)
            elif selector := re.fullmatch(r"(?:sel\((\w+)\))?", key):
                recipe.specs += [(selector[1] or "", s) for s, _ in texts([node], "the packages")]
            else:
                faults.add(node.line, f'{quoted(key)} is no spec; write it like "bwa=0.7.18"')
    if variables := top.get("variables"):
        if not isinstance(variables.value, dict | None):
            faults.add(variables.line, "variables must be lines such as NAME: VALUE")
        for name, node in variables.value.items() if isinstance(variables.value, dict) else ():
            if not (is_variable(name) and isinstance(node.value, str | None)):
                faults.add(node.line, f"{quoted(name)} must be a variable's name, with one value")
            recipe.variables[name] = str(node.value or "")
    if not (faults or recipe.specs or recipe.pip.lines):
        faults.add(top["dependencies"].line, "dependencies names no package")
    if faults:
        raise InvalidInput(*faults.take())
    return recipe
