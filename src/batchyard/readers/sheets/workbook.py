"""Reads one tab of an xlsx workbook, with each cell as near to what was typed as Excel kept."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils import column_index_from_string

from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers.sheets.header import HEAD_ROWS
from batchyard.readers.sheets.parts import best_part, has_sections
from batchyard.readers.sheets.sheet import BLANKS, MOST_BYTES, Line, Request, Sheet, check_size
from batchyard.readers.sheets.table import make_sheet
from batchyard.readers.text import MIB, listed, quoted

MOST_UNPACKED_BYTES = 512 * MIB
_MOST_PACKING = 100
"""How many times its size a file may unpack to. Spreadsheet programs reach about 20."""
_ALWAYS_UNPACKED_BYTES = 16 * MIB

_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d+):[A-Z]{1,3}(\d+)"')
_UNCALCULATED = re.compile(
    rb'<c r="([A-Z]{1,3})(\d+)"(?![^>]*t="str")[^>]*><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>'
)


class _Budget:
    """Counts the cells and characters that are read, which a small file can make very many of."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._cells = self._characters = 0

    def spend(self, cells: int = 0, characters: int = 0) -> None:
        self._cells += cells
        self._characters += characters
        check_size(0, self._cells, self._label)
        if self._characters > MOST_BYTES:
            raise InvalidInput(
                f"{self._label}: its cells hold more than the limit of {MOST_BYTES // MIB} MiB"
            )


def read_workbook(data: bytes, request: Request) -> Sheet:
    label = request.label
    most = min(MOST_UNPACKED_BYTES, max(_ALWAYS_UNPACKED_BYTES, _MOST_PACKING * len(data)))

    def check_unpacked(members: Iterable[zipfile.ZipInfo]) -> None:
        if sum(member.file_size for member in members) > most:
            raise InvalidInput(
                f"{label}: it unpacks to more than the limit of {most // MIB} MiB for a file of "
                "its size; save it as CSV"
            )

    try:
        with warnings.catch_warnings(), zipfile.ZipFile(io.BytesIO(data)) as archive:
            warnings.simplefilter("ignore")  # About styles and extensions that we do not read.
            check_unpacked(archive.infolist())
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            tabs: list[Any] = book.worksheets
            check_unpacked(archive.getinfo(tab._worksheet_path) for tab in tabs)  # Tabs may share.
            chosen, section = _choose_tab({tab.title: tab for tab in tabs}, request)
            # The streaming reader tells of neither merged cells nor formulas without a value.
            markup = archive.read(chosen._worksheet_path)
            lines = _lines(chosen, _merged_down(markup), _Budget(label))
            return make_sheet(
                lines, request._replace(part=section), 0, _uncalculated(markup, label)
            )
    except InvalidInput:
        raise
    except Exception as error:  # noqa: BLE001 - openpyxl has no one error for a damaged file
        raise InvalidInput(
            f"{label}: not a readable xlsx file ({quoted(str(error))}); save it as xlsx or CSV"
        ) from None


def _choose_tab(tabs: dict[str, Any], request: Request) -> tuple[Any, str | None]:
    """The tab, and the section in it if one was chosen."""
    part = request.part
    if part in tabs:
        return tabs[part], None
    title, mark, section = (part or "").rpartition("#")
    if mark and title in tabs:
        return tabs[title], section
    shown = {title: tab for title, tab in tabs.items() if tab.sheet_state == "visible"} or tabs
    budget = _Budget(request.label)
    heads = {name: list(islice(_lines(tab, {}, budget), HEAD_ROWS)) for name, tab in shown.items()}
    if part is not None:
        heads = {name: head for name, head in heads.items() if has_sections(head)}
        if not heads:
            hint = nearest(part, tabs) or f"; it has {listed(list(tabs))}"
            raise InvalidInput(f"{request.label}: no tab is called {quoted(part)}{hint}")
    return tabs[best_part("tabs", heads, request)], part


def _uncalculated(markup: bytes, label: str) -> dict[int, str]:
    """A fault for each column that has a formula without a value."""
    found: dict[int, str] = {}
    for formula in _UNCALCULATED.finditer(markup):
        letters, row = formula[1].decode(), formula[2].decode()
        found.setdefault(
            column_index_from_string(letters) - 1,
            f"{label}, cell {letters}{row}: its formula has no stored value; "
            "open the file in a spreadsheet program and save it",
        )
    return found


def _merged_down(markup: bytes) -> dict[int, list[tuple[int, int]]]:
    """For each row where cells merged downwards begin: their columns and last rows."""
    merged: dict[int, list[tuple[int, int]]] = {}
    for letters, top, bottom in _MERGED.findall(markup):
        column = column_index_from_string(letters.decode()) - 1
        merged.setdefault(int(top), []).append((column, int(bottom)))
    return merged


def _lines(tab: Any, merged: dict[int, list[tuple[int, int]]], budget: _Budget) -> Iterator[Line]:
    tab.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
    carried: dict[int, tuple[int, str]] = {}
    width = 1
    for number, row in enumerate(tab.iter_rows(), 1):
        budget.spend(cells=max(len(row), 5))  # An empty row takes time too.
        texts = {at: _text(cell) for at, cell in enumerate(row) if cell.value is not None}
        if not any(texts.values()):
            continue
        cells = [""] * (max(at for at, text in texts.items() if text) + 1)
        for at, text in texts.items():
            if text:
                cells[at] = text
        width = max(width, len(cells))
        budget.spend(max(width - len(row), 0), sum(map(len, texts.values())))
        cells += [""] * (width - len(cells))
        for column, (bottom, value) in carried.items():
            if number <= bottom:
                cells[column] = value
        for column, bottom in merged.get(number, ()):
            if column < width:
                carried[column] = (bottom, cells[column])
        is_alone = len(texts) == 1
        remark = re.match(r"#[\s#]|#\S+ " if is_alone else r"#[\s#]", cells[0]) is not None
        yield Line(number, cells, remark, ragged=False)


def _text(cell: Any) -> str:
    value = cell.value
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
