"""`read_sheet`: a sample sheet as a list of dicts."""

import os
from collections.abc import Iterable

from batchyard.core.errors import InvalidInput
from batchyard.readers.sheets import load_sheet
from batchyard.readers.sheets.table import find_column, missing_column

from .exits import no_tracebacks, without_traceback


def read_sheet(
    path: str | os.PathLike[str], *, columns: Iterable[str] | None = None
) -> list[dict[str, str]]:
    """The rows of a CSV, TSV, xlsx or JSON Lines file, with every cell as text.

    Keys are the header's names in lower case with underscores: `Sample ID` gives `sample_id`.
    With `columns`, rows hold just those, spelt as you give them, and a missing one is refused.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "samples.csv")
    ...     _ = path.write_text("Sample ID;Dose\\n007;1.10\\n")
    ...     read_sheet(path)
    [{'sample_id': '007', 'dose': '1.10'}]
    """
    label = os.fspath(path)
    wanted = [columns] if isinstance(columns, str) else list(columns or ())
    with no_tracebacks():
        sheet = load_sheet(os.path.expanduser(label), label, wanted)
    if columns is None:
        return [dict(zip(sheet.columns, row, strict=True)) for row in sheet.rows]
    places: dict[str, int] = {}
    for name in wanted:
        if (found := find_column(name, sheet.columns)) is not None:
            places[name] = sheet.columns.index(found)
    if faults := [missing_column(name, sheet) for name in wanted if name not in places]:
        raise without_traceback(InvalidInput(*faults))
    return [{name: row[place] for name, place in places.items()} for row in sheet.rows]
