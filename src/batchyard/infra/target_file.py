"""Writes a target into batchyard.toml, and leaves the rest of that file as it is."""

import codecs
import contextlib
import importlib.util
import json
import os
import re
import shutil
import tomllib
from collections.abc import Mapping
from typing import Any

from batchyard.core.errors import InvalidInput, explained
from batchyard.readers.settings import FILE_NAME, MOST_BYTES, project_file
from batchyard.readers.text import read_bytes

Changes = Mapping[str, str | None]
"""Settings to write, and with None those to remove."""
# A line with three quotes may be the end of a long string.
_COMMENT_OR_BLANK = re.compile(r"""(?!.*(?:"{3}|'{3}))\s*(?:#.*)?""")


def path_in(root: str) -> str:
    """The file that a run in `root` reads. A new one there would hide one further up."""
    return project_file(root) or os.path.join(root, FILE_NAME)


def check(path: str, name: str, changes: Changes) -> None:
    """Refuse now what `write` would refuse."""
    _edited(path, name, changes)
    real = os.path.realpath(path)
    places = [os.path.dirname(real), *([real] if os.path.exists(real) else [])]
    if changes and not all(os.access(place, os.W_OK) for place in places):
        raise InvalidInput(f'cannot write "{path}"; run this in a folder of your own')


def write(path: str, name: str, changes: Changes) -> None:
    data, real = _edited(path, name, changes), os.path.realpath(path)
    draft = f"{real}.{os.getpid()}.new"
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                _copy_access(real, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, real)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise InvalidInput(f'cannot write "{path}": {explained(error)}; run `up` again') from None


def _copy_access(original: str, draft: str) -> None:
    """Under sudo, or in a team's folder, a new file would shut out those who had the old one."""
    status = os.stat(original)
    for user, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(draft, user, group)
    shutil.copymode(original, draft)


def as_table(name: str, settings: Mapping[str, str]) -> str:
    """
    >>> print(as_table("aws", {"queue": "main"}), end="")
    [targets.aws]
    queue = "main"
    """
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items()
    ]
    return f"[targets.{name}]\n" + "".join(lines)


def _edited(path: str, name: str, changes: Changes) -> bytes:
    if not importlib.util.find_spec("tomlkit"):
        raise InvalidInput('this needs tomlkit: install batchyard with its "aws" extra')
    data = read_bytes(path, path, MOST_BYTES) if os.path.exists(path) else b""
    mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    try:
        text = data[len(mark) :].decode()
        wanted = tomllib.loads(text, parse_float=str)
        is_new = name not in wanted.setdefault("targets", {})
        _apply(wanted["targets"].setdefault(name, {}), changes)
        edited = _appended(text, name, changes) if is_new else _in_place(text, name, changes)
        if "\r\n" in text and not re.search(r"(?<!\r)\n", text):
            edited = re.sub(r"(?<!\r)\n", "\r\n", edited)
        if tomllib.loads(edited, parse_float=str) == wanted:
            return mark + edited.encode()
    except (ValueError, TypeError, AttributeError):
        pass  # The last two: it was edited while the stack came up, and a target is no table.
    raise InvalidInput(
        f'cannot add the target to "{path}" without harm; save it as plain UTF-8, with each target '
        "under a heading of its own, [targets.NAME]"
    )


def _apply(table: Any, changes: Changes) -> None:
    for key, value in changes.items():
        spelled = next((each for each in table if each.replace("-", "_") == key), key)
        if value is not None:
            table[spelled] = value
        elif spelled in table:
            del table[spelled]


def _appended(text: str, name: str, changes: Changes) -> str:
    gap = "" if not text.strip() else "\n" if text.endswith("\n") else "\n\n"
    return text + gap + as_table(name, {k: v for k, v in changes.items() if v is not None})


def _in_place(text: str, name: str, changes: Changes) -> str:
    import tomlkit

    document: Any = tomlkit.parse(text)
    for key, value in changes.items():
        _apply(document["targets"][name], {key: value})
        text = _raised(text, tomlkit.dumps(document))
        document = tomlkit.parse(text)
    return text


def _raised(before: str, after: str) -> str:
    """tomlkit adds a setting below the comments that introduce the next table. Move it above."""
    old, new = before.split("\n"), after.split("\n")
    at = next((n for n, line in enumerate(old) if new[n : n + 1] != [line]), 0)
    added = new[at : at + len(new) - len(old)]
    is_inserted = new == old[:at] + added + old[at:]
    if not is_inserted or _begins_table(added) or not _begins_table(old[at:]):
        return after
    while at and _COMMENT_OR_BLANK.fullmatch(old[at - 1]):
        at -= 1
    return "\n".join([*old[:at], *filter(str.strip, added), *old[at:]])


def _begins_table(lines: list[str]) -> bool:
    return "".join(lines).lstrip().startswith("[")
