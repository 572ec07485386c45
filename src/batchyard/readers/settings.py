"""Finds and merges batchyard.toml files, the environment and `--set`, and remembers each origin.

It knows no back end: the caller says which settings the chosen one has.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers.text import MIB, assignments, decode, quoted, read_bytes

FILE_NAME = "batchyard.toml"
TARGET_VARIABLE = "BATCHYARD_ON"
MOST_BYTES = MIB
MOST_DEPTH = 20
_KEY_PART = "\"[^\"]*\"|'[^']*'|[^.]+"
_TOP_KEYS = ("default", "group", "store", "targets", "buckets")

Key = tuple[str, ...]
"""A setting's path within its target: `("partition",)` or `("defaults", "memory")`."""


class Setting(NamedTuple):
    value: Any
    origin: str
    """A file and line, an environment variable or a flag."""
    typed: bool = True
    """False for the bare text of a flag or a variable, which may stand for a number or a list."""


class Settings(NamedTuple):
    """What the settings files say, with the project's laid over the user's."""

    files: list[str]
    default: Setting | None
    targets: dict[str, dict[Key, Setting]]
    buckets: dict[Key, Setting]
    group: Setting | None = None
    """The Unix group that shares the project."""
    store: Setting | None = None
    """The store of results: an absolute path or a URL."""

    def choose(self, on: str | None, environ: Mapping[str, str]) -> Setting:
        """The name of a run's target."""
        if on:
            return Setting(on, "--on")
        if environ.get(TARGET_VARIABLE):
            return Setting(environ[TARGET_VARIABLE], TARGET_VARIABLE)
        return self.default or Setting("local", "default")


def user_file(environ: Mapping[str, str]) -> str:
    folder = environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(folder, "batchyard", FILE_NAME)


def project_file(root: str) -> str | None:
    """The nearest settings file in `root` or above it."""
    folder = root
    while True:
        path = os.path.join(folder, FILE_NAME)
        if os.path.isfile(path) and (folder == root or _is_trusted(path, root)):
            return path
        folder, below = os.path.dirname(folder), folder
        if folder == below:
            return None


def _is_trusted(path: str, root: str) -> bool:
    # Settings can hold shell lines, and anybody can write to a folder such as /tmp.
    return os.stat(path).st_uid in (0, os.getuid(), os.stat(root).st_uid)


def read_settings(root: str, environ: Mapping[str, str]) -> Settings:
    paths = [path for path in (user_file(environ), project_file(root)) if path]
    files = [path for path in dict.fromkeys(paths) if os.path.isfile(path)]
    default = group = store = None
    buckets: dict[Key, Setting] = {}
    faults: list[str] = []
    targets: dict[str, dict[Key, Setting]] = {}
    for path in files:
        try:
            found = _read_file(path, FILE_NAME if os.path.dirname(path) == root else path)
        except InvalidInput as error:
            faults += error.faults
            continue
        default, group = found.default or default, found.group or group
        store = found.store or store
        buckets |= found.buckets
        for name, settings in found.targets.items():
            below = targets.get(name, {})
            backends = {t[("backend",)].value for t in (below, settings) if ("backend",) in t}
            # One back end's settings mean nothing to another.
            targets[name] = settings if len(backends) > 1 else overlaid(below, settings)
    if faults:
        raise InvalidInput(*faults)
    return Settings(files, default, targets, buckets, group, store)


def overlaid(below: Mapping[Key, Setting], above: Mapping[Key, Setting]) -> dict[Key, Setting]:
    """Tables merge key by key. Anything else is replaced whole."""
    tables = {key[:end] for key in above for end in range(1, len(key))}
    kept = {
        key: setting
        for key, setting in below.items()
        if key not in tables and not any(key[: end + 1] in above for end in range(len(key)))
    }
    return kept | dict(above)


def from_environment(
    target: str, keys: Collection[Key], environ: Mapping[str, str]
) -> dict[Key, Setting]:
    """Those of `keys` that a variable such as `BATCHYARD_CLUSTER_PARTITION` sets."""
    prefix = re.sub(r"\W", "_", f"BATCHYARD_{target}_").upper()
    variables = {key: prefix + "_".join(key).upper() for key in keys}
    return {key: Setting(environ[v], v, False) for key, v in variables.items() if environ.get(v)}


def from_flags(given: Sequence[str]) -> dict[Key, Setting]:
    """
    >>> from_flags(["defaults.time=01:30:00"])[("defaults", "time")].value
    '01:30:00'
    """
    found = {}
    for name, values in assignments("--set", given).items():
        first, *rest = [part.strip("\"'") for part in re.findall(_KEY_PART, name)] or [""]
        found[(first.replace("-", "_"), *rest)] = Setting(values[-1], "--set", False)
    return found


def nested(settings: Mapping[Key, Any]) -> dict[str, Any]:
    """
    >>> nested({("a", "b"): 1, ("c",): 2})
    {'a': {'b': 1}, 'c': 2}
    """
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        table = tree
        for part in key[:-1]:
            if not isinstance(table.get(part), dict):
                table[part] = {}
            table = table[part]
        table[key[-1]] = value
    return tree


def _read_file(path: str, label: str) -> Settings:
    import tomllib

    text = decode(read_bytes(path, label, MOST_BYTES), label)
    try:
        if re.search(rf"(?m)^[ \t\[]*(?:[\w\"' -]++\.){{{MOST_DEPTH}}}", text):
            raise RecursionError  # tomllib takes quadratic time and memory over a dotted key.
        document = tomllib.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(_explain(error, label, text)) from None
    lines = _key_lines(text)

    def origin(*key: str) -> str:
        known = (lines[key[:end]] for end in range(len(key), 0, -1) if key[:end] in lines)
        line = next(known, None)
        return f"{label}, line {line}" if line else label

    faults = []
    for name in document.keys() - _TOP_KEYS:
        hint = nearest(name, _TOP_KEYS) or "; settings go under [targets.NAME]"
        if name == "defaults":
            hint = "; defaults for jobs go under [targets.NAME.defaults]"
        if name == "jobs":
            hint = '; options for some jobs go under [targets.NAME.jobs."PATTERN"]'
        faults.append(f"{origin(name)}: unknown key {quoted(name)}{hint}")
    default = document.get("default")
    if not isinstance(default, str | None):
        faults.append(f'{origin("default")}: default must name a target, as in default = "local"')
    group = document.get("group")
    if type(group) not in (str, int, type(None)) or group == "":
        faults.append(f'{origin("group")}: group must name a Unix group, as in group = "lab"')
    store = None
    if "store" in document:
        try:
            store = Setting(_store_location(document["store"], path), origin("store"))
        except ValueError as error:
            faults.append(f"{origin('store')}: {error}")
    tables = document.get("targets", {})
    targets: dict[str, dict[Key, Setting]] = {}
    for name, table in tables.items() if isinstance(tables, dict) else [("NAME", None)]:
        if not isinstance(table, dict):
            faults.append(f"{origin('targets', name)}: a target is a table, as in [targets.{name}]")
            continue
        targets[name] = {
            key: Setting(value, origin("targets", name, *key)) for key, value in _leaves(table, ())
        }
        for key in targets[name].keys() & {("group",), ("store",)}:
            place = targets[name][key].origin
            faults.append(
                f"{place}: {key[0]} is for the whole project; move it above the first [table]"
            )
        # TOML puts a line at the file's end in the last table, and jobs would run elsewhere.
        for key in targets[name].keys() & {("default",), ("defaults", "default")}:
            faults.append(
                f"{targets[name][key].origin}: default chooses the target only at the top of the "
                "file; move it above the first [table]"
            )
    if faults:
        raise InvalidInput(*sorted(faults))
    leaves = _leaves({"buckets": document.get("buckets", {})}, ())
    buckets = {key[1:] or ("",): Setting(value, origin(*key)) for key, value in leaves}
    chosen = Setting(default, origin("default")) if default else None
    shared_by = None if group is None else Setting(group, origin("group"))
    return Settings([path], chosen, targets, buckets, shared_by, store)


def _store_location(value: object, file: str) -> str:
    """A relative path starts at the folder of the settings `file`."""
    is_text = isinstance(value, str) and value.strip() and value.isprintable()
    if is_text and "://" not in str(value):
        return os.path.abspath(os.path.join(os.path.dirname(file), os.path.expanduser(str(value))))
    if is_text and re.match(r"(s3|gs)://[^/]", str(value)):
        return str(value).rstrip("/")
    raise ValueError(
        'store must name a folder or an s3:// or gs:// prefix, as in store = "/lab/store"'
    )


def group_id(setting: Setting) -> int:
    """Raises `InvalidInput` unless it is a group that this process is in."""
    import grp

    name = str(setting.value)
    try:
        number = int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        ours = (group.gr_name for group in grp.getgrall() if group.gr_gid in os.getgroups())
        hint = nearest(name, ours)
        raise InvalidInput(
            f"{setting.origin}: there is no Unix group {quoted(name)}{hint}"
        ) from None
    if os.geteuid() and number not in (os.getegid(), *os.getgroups()):
        raise InvalidInput(f"{setting.origin}: you are not in the Unix group {quoted(name)}")
    return number


def _explain(error: Exception, label: str, text: str) -> str:
    if isinstance(error, RecursionError):
        return f"{label}: it is nested too deeply"
    where = re.search(r" \(at line (\d+), column \d+\)", str(error))
    if not where:
        return f"{label}: not valid TOML: {error}"
    cause, line = str(error)[: where.start()], text.split("\n")[int(where[1]) - 1]
    if "overwrite" in cause or "twice" in cause:
        cause = "this is already set above; keep one"
    elif "\xa0" in line:
        cause = "it has a no-break space; type a plain one"
    elif re.search(r"=\s*[^\"'\s\[{]", line):
        cause += '; text needs plain quotes, as in memory = "4GiB"'
    return f"{label}, line {where[1]}: not valid TOML: {cause}"


def _leaves(table: Mapping[str, Any], above: Key) -> list[tuple[Key, Any]]:
    found: list[tuple[Key, Any]] = []
    for name, value in table.items():
        key = (*above, name) if above else (name.replace("-", "_"),)
        if isinstance(value, dict):
            found += _leaves(value, key)
        else:
            # TOML reads a bare 01:30:00 as a time of day.
            found.append((key, value.isoformat() if hasattr(value, "isoformat") else value))
    return found


def _key_lines(text: str) -> dict[Key, int]:
    """The line of each table and key, which tomllib does not keep. It serves messages only."""
    lines: dict[Key, int] = {}
    table: Key = ()
    for number, line in enumerate(text.split("\n"), 1):
        if match := re.match(r"\s*+(\[*+)([\w\"'. :/-]++)[\]=]", line):
            key = tuple(part.strip("\"' ") for part in match[2].split("."))
            table, key = (key, key) if match[1] else (table, table + key)
            for end in range(1, len(key) + 1):
                lines.setdefault(key[:end], number)
    return lines
