"""Reads JSON Lines, or one JSON list of objects, as a sheet. Numbers stay as they were typed."""

import json
import re
from collections.abc import Iterator

from batchyard.core.errors import InvalidInput
from batchyard.readers.sheets import table
from batchyard.readers.sheets.table import BLANKS, Sheet
from batchyard.readers.text import quoted

_GAP = re.compile(r"(?:[\s,\ufeff]+|(?:#|//).*)*+")


class _Number(str):
    """A number's own spelling."""


class _Object(list[tuple[str, object]]):
    """An object's pairs, repeated keys included."""


def looks_like(text: str) -> bool:
    return re.match(r'\s*+\[?\s*+\{\s*+"', text) is not None


def read_json_lines(text: str, label: str) -> Sheet:
    places: dict[str, int] = {}
    layouts: dict[tuple[str, ...], list[int]] = {}
    records: list[dict[int, str]] = []
    numbers: list[int] = []
    for number, pairs in _objects(text, label):
        keys = tuple([key for key, _ in pairs])
        if (layout := layouts.get(keys)) is None:
            names = table.column_names(keys, f"{label}, row {number}")
            layout = layouts[keys] = [places.setdefault(name, len(places)) for name in names]
        try:
            record = {at: _cell(value) for at, (_, value) in zip(layout, pairs, strict=True)}
            "".join(record.values()).encode()
        except (RecursionError, UnicodeEncodeError):
            raise InvalidInput(
                f"{label}, row {number}: a value is nested too deeply, or is not valid Unicode"
            ) from None
        if any(record.values()):
            records.append(record)
            numbers.append(number)
            table.check_size(len(records), len(places), label)
    places.pop("", None)
    if not places:
        raise InvalidInput(f"{label}: it is empty; it needs an object for each job")
    rows = [tuple([record.get(at, "") for at in places.values()]) for record in records]
    return Sheet(label, tuple(places), rows, numbers)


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
    if isinstance(value, str):
        return str(value).strip(BLANKS)
    return "" if value is None else _as_json(value)


def _as_json(value: object) -> str:
    if isinstance(value, _Number):
        return str(value)
    if isinstance(value, _Object):
        return "{" + ",".join(f"{_as_json(key)}:{_as_json(item)}" for key, item in value) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
