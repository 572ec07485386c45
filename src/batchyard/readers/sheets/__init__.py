"""Sample sheets: CSV, TSV, xlsx and JSON Lines in, named columns of text out."""

import os
from collections.abc import Collection

from batchyard.core.errors import InvalidInput
from batchyard.readers.sheets.table import Sheet
from batchyard.readers.text import MIB, decode, read_bytes
from batchyard.storage.paths import is_url

MOST_BYTES = 256 * MIB

_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file; save it as plain xlsx or CSV",
    b"\x1f\x8b": "compressed; unpack it first",
}


def load_sheet(path: str, label: str, expected: Collection[str] = (), root: str = "") -> Sheet:
    """Read a sheet, telling its format by its contents.

    `expected` are names that may be columns. They tell a header from a title that looks like one.
    `root` is the project whose settings apply to a URL, by default the current folder.
    """
    tab = None
    if "#" in os.path.basename(path) and not os.path.exists(path):
        path, _, tab = path.rpartition("#")
    if is_url(path):
        from batchyard.readers.urls import read_url

        data = read_url(path, label, MOST_BYTES, root or os.getcwd())
    else:
        data = read_bytes(path, label, MOST_BYTES)
    if data.startswith(b"PK\x03\x04"):
        from batchyard.readers.sheets.workbook import read_workbook

        return read_workbook(data, label, expected, tab)
    if tab is not None:
        raise InvalidInput(f"{label}: only an xlsx file has tabs to choose with #")
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise InvalidInput(f"{label}: it is {what}")
    text = decode(data, label)
    from batchyard.readers.sheets import delimited, json_lines

    if path.lower().endswith((".jsonl", ".ndjson", ".json")) or json_lines.looks_like(text):
        return json_lines.read_json_lines(text, label)
    return delimited.read_delimited(text, label, expected)
