"""Reads one tab of an xlsx workbook, with each cell as near to what was typed as Excel kept."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils import column_index_from_string

from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers.sheets import table
from batchyard.readers.sheets.table import BLANKS, Line, Sheet
from batchyard.readers.text import MIB, listed, quoted

MOST_UNPACKED_BYTES = 512 * MIB

_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d+):[A-Z]{1,3}(\d+)"')
_UNCALCULATED = re.compile(
    rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>'
)


def read_workbook(data: bytes, label: str, expected: Collection[str], tab: str | None) -> Sheet:
    try:
        with warnings.catch_warnings(), zipfile.ZipFile(io.BytesIO(data)) as archive:
            warnings.simplefilter("ignore")  # About styles and extensions that we do not read.
            if sum(member.file_size for member in archive.infolist()) > MOST_UNPACKED_BYTES:
                raise InvalidInput(
                    f"{label}: it unpacks to more than the limit of "
                    f"{MOST_UNPACKED_BYTES // MIB} MiB; save it as CSV"
                )
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            chosen = _choose_tab(book.worksheets, label, expected, tab)
            # The streaming reader tells of neither merged cells nor formulas without a value.
            markup = archive.read(chosen._worksheet_path)
            if formula := _UNCALCULATED.search(markup):
                raise InvalidInput(
                    f"{label}, cell {formula[1].decode()}: its formula has no stored value; "
                    "open the file in a spreadsheet program and save it"
                )
            return table.make_sheet(_lines(chosen, _merged_down(markup)), label, expected)
    except InvalidInput:
        raise
    except Exception as error:  # noqa: BLE001 - openpyxl has no one error for a damaged file
        raise InvalidInput(
            f"{label}: not a readable xlsx file ({quoted(str(error))}); save it as xlsx or CSV"
        ) from None


def _choose_tab(tabs: list[Any], label: str, expected: Collection[str], name: str | None) -> Any:
    if name is not None:
        titled = {tab.title: tab for tab in tabs}
        if name not in titled:
            hint = nearest(name, titled) or f"; it has {listed(list(titled))}"
            raise InvalidInput(f"{label}: no tab is called {quoted(name)}{hint}")
        return titled[name]

    def merit(tab: Any) -> tuple[int, bool, bool]:
        head = list(islice(_lines(tab, {}), table.HEAD_ROWS))
        if not head:
            return (0, False, False)
        header = head[table.find_header(head, expected)]
        is_table = table.filled(header) > 1 and header is not head[-1]
        return (table.count_expected(header, expected), is_table, True)

    shown = [tab for tab in tabs if tab.sheet_state == "visible"] or tabs
    merits = [merit(tab) for tab in shown]
    best = [tab for tab, found in zip(shown, merits, strict=True) if found == max(merits)]
    if len(best) > 1 and any(max(merits)):
        raise InvalidInput(
            f"{label}: the tabs {listed([tab.title for tab in best])} each hold a table; "
            f"choose one, as in {quoted(f'{label}#{best[0].title}')}"
        )
    return best[0]


def _merged_down(markup: bytes) -> dict[int, list[tuple[int, int]]]:
    """For each row where cells merged downwards begin: their columns and last rows."""
    merged: dict[int, list[tuple[int, int]]] = {}
    for letters, top, bottom in _MERGED.findall(markup):
        column = column_index_from_string(letters.decode()) - 1
        merged.setdefault(int(top), []).append((column, int(bottom)))
    return merged


def _lines(tab: Any, merged: dict[int, list[tuple[int, int]]]) -> Iterator[Line]:
    tab.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
    carried: dict[int, tuple[int, str]] = {}
    width = 2
    for number, row in enumerate(tab.iter_rows(), 1):
        if number > table.MOST_ROWS:
            break  # Beyond the last row that the format allows.
        cells = [_text(cell) for cell in row]
        if not any(cells):
            continue
        while not cells[-1]:
            cells.pop()
        width = max(width, len(cells))
        cells += [""] * (width - len(cells))
        for column, (bottom, value) in carried.items():
            if number <= bottom:
                cells[column] = value
        for column, bottom in merged.get(number, ()):
            if column < width:
                carried[column] = (bottom, cells[column])
        remark = re.match(r"#[\s#]", cells[0]) is not None
        yield Line(number, cells, remark, ragged=False)


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.strip(BLANKS)
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return str(value).removesuffix(" 00:00:00")


def _number(value: float, style: str) -> str:
    """With the zeros that the cell's format shows, as in 007 and 1.10, but never rounded."""
    # Excel keeps 15 digits; more are only the noise of binary fractions.
    exact = Decimal(value) if isinstance(value, int) else Decimal(f"{value:.15g}")
    zeros = re.fullmatch(r"(0+)(?:\.(0+))?(%?)", style)
    if not zeros:
        return f"{exact:f}"
    if zeros[3]:
        exact = exact.scaleb(2)
    whole, _, fraction = f"{abs(exact):f}".partition(".")
    fraction = fraction.ljust(len(zeros[2] or ""), "0")
    digits = whole.zfill(len(zeros[1])) + ("." + fraction if fraction else "")
    return ("-" if exact < 0 else "") + digits + zeros[3]
