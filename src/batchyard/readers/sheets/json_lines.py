"""Reads JSON Lines, or one JSON list of objects, as a sheet. Numbers stay as they were typed."""

import json
import re
from collections.abc import Iterator

from batchyard.core.errors import InvalidInput
from batchyard.readers.sheets.sheet import BLANKS, Request, Sheet, check_size, column_names
from batchyard.readers.text import quoted, warn

_GAP = re.compile(r"(?:[\s,\ufeff]+|(?:#|//).*)*+")


class _Number(str):
    """A number's own spelling."""


class _Object(list[tuple[str, object]]):
    """An object's pairs, repeated keys included."""


def looks_like(text: str) -> bool:
    return re.match(r'\s*+\[?\s*+\{\s*+"', text) is not None


def read_json_lines(text: str, request: Request) -> Sheet:
    label = request.label
    if request.part is not None:
        raise InvalidInput(f"{label}: JSON has no tabs or sections to choose with #")
    if not request.header:
        raise InvalidInput(f"{label}: in JSON the keys name the columns; leave header as it is")
    check_size(text.count("\n{"), 0, label)
    places: dict[str, int] = {}
    unusable: dict[str, str] = {}
    layouts: dict[tuple[str, ...], list[tuple[str, int]]] = {}
    records: list[dict[int, str]] = []
    numbers: list[int] = []
    for number, pairs in _objects(text, label):
        keys = tuple([key for key, _ in pairs])
        if (layout := layouts.get(keys)) is None:
            names, repeated = column_names(keys, f"{label}, row {number}")
            unusable.update(
                (name, fault) for name, fault in repeated.items() if name not in unusable
            )
            layout = layouts[keys] = [
                (name, places.setdefault(name, len(places))) for name in names
            ]
            if "" in names and not request.columns:
                warn(
                    f"{label}: the key {quoted(keys[names.index('')])} is no name, and is left out"
                )
        record = {}
        for (name, at), (key, value) in zip(layout, pairs, strict=True):
            try:
                record[at] = _cell(value)
            except (RecursionError, UnicodeEncodeError):
                cause = f"{quoted(key)} is nested too deeply, or is not valid Unicode"
                unusable.setdefault(name, f"{label}, row {number}: {cause}")
        if any(record.values()) or len(record) < len(pairs):
            records.append(record)
            numbers.append(number)
            check_size(len(records), len(records) * len(places), label)
    if not any(places):
        raise InvalidInput(f"{label}: it is empty; it needs an object for each job")
    unusable.pop("", None)
    kept = {name: at for name, at in places.items() if name and name not in unusable}
    rows = [tuple([record.get(at, "") for at in kept.values()]) for record in records]
    return Sheet(label, tuple(kept), rows, numbers, unusable)


def _objects(text: str, label: str) -> Iterator[tuple[int, _Object]]:
    """Each object, with the line that it starts on."""
    decoder = json.JSONDecoder(
        parse_int=_Number, parse_float=_Number, parse_constant=_Number, object_pairs_hook=_Object
    )

    def skip(at: int) -> int:
        gap = _GAP.match(text, at)
        return gap.end() if gap else at

    at, end = skip(0), len(text)
    if text.startswith("[", at) and text.rstrip().endswith("]"):
        at, end = skip(at + 1), text.rindex("]")
    line, counted = 1, 0
    while at < end:
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, after = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise InvalidInput(f"{label}, row {line}: not valid JSON: {error.msg}") from None
        except RecursionError:
            raise InvalidInput(f"{label}, row {line}: it is nested too deeply") from None
        if not isinstance(value, _Object):
            raise InvalidInput(
                f"{label}, row {line}: {quoted(text[at:after])} is not an object; "
                'write a row as {"column": "value"}'
            )
        yield line, value
        at = skip(after)


def _cell(value: object) -> str:
    if value is None:
        return ""
    text = str(value).strip(BLANKS) if isinstance(value, str) else _as_json(value)
    text.encode()  # An escape may stand for half of a character.
    return text


def _as_json(value: object) -> str:
    if isinstance(value, _Number):
        return str(value)
    if isinstance(value, _Object):
        return "{" + ",".join(f"{_as_json(key)}:{_as_json(item)}" for key, item in value) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
