"""Sample sheets: CSV, TSV, xlsx and JSON Lines in, named columns of text out."""

import os

from batchyard.core.errors import InvalidInput
from batchyard.readers.sheets.sheet import MOST_BYTES, Request, Sheet
from batchyard.readers.text import decode, listed, read_bytes
from batchyard.runtime.protocol import is_url

_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file; save it as plain xlsx or CSV",
    b"\x1f\x8b": "compressed; unpack it first",
}


def load_sheet(path: str, request: Request, root: str = "") -> Sheet:
    """Read a sheet, telling its format by its contents.

    `root` is the project whose settings apply to a URL, by default the current folder.
    """
    label, columns = request.label, request.columns
    if not request.header and not (columns and all(columns)):
        raise InvalidInput(f"{label}: without a header it needs columns, a name for each in order")
    if not request.header and len(set(columns)) < len(columns):
        raise InvalidInput(f"{label}: a name is repeated among the columns {listed(list(columns))}")
    path, part = split_part(path)
    if is_url(path):
        from batchyard.readers.urls import read_url

        data = read_url(path, label, MOST_BYTES, root or os.getcwd())
    else:
        data = read_bytes(path, label, MOST_BYTES)
    if request.may_be_empty and not data.strip():
        return Sheet(label, tuple(columns), [], [])
    sheet = _parse(data, path, request._replace(part=part, expected=columns or request.expected))
    return sheet.only(list(dict.fromkeys(columns))) if columns else sheet


def split_part(path: str) -> tuple[str, str | None]:
    """A file's path, and what follows its `#`: a tab, a section, or `Tab#Section`."""
    if "#" not in os.path.basename(path) or os.path.exists(path):
        return path, None
    ends = [at for at in range(len(os.path.dirname(path)), len(path)) if path[at] == "#"]
    end = next((at for at in reversed(ends) if os.path.exists(path[:at])), ends[-1])
    return path[:end], path[end + 1 :]


def _parse(data: bytes, path: str, request: Request) -> Sheet:
    if data.startswith(b"PK\x03\x04"):
        from batchyard.readers.sheets.workbook import read_workbook

        return read_workbook(data, request)
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise InvalidInput(f"{request.label}: it is {what}")
    text = decode(data, request.label)
    from batchyard.readers.sheets import delimited, json_lines

    if path.lower().endswith((".jsonl", ".ndjson", ".json")) or json_lines.looks_like(text):
        return json_lines.read_json_lines(text, request)
    return delimited.read_delimited(text, request)
