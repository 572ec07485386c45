"""`read_sheet`: a sample sheet as a list of dicts."""

import os
from collections.abc import Iterable

from batchyard.readers.sheets import load_sheet
from batchyard.readers.sheets.sheet import Request
from batchyard.readers.text import warn

from .exits import no_tracebacks


def read_sheet(
    path: str | os.PathLike[str], *, columns: Iterable[str] | None = None, header: bool = True
) -> list[dict[str, str]]:
    """The rows of a CSV, TSV, xlsx or JSON Lines file, with every cell as text.

    Keys are the header's names in lower case with underscores: `Sample ID` gives `sample_id`.
    With `columns`, rows hold just those, spelt as you give them, and a missing one is refused.
    With `header=False`, the file has no header, and `columns` names its columns in their order.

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
        sheet = load_sheet(os.path.expanduser(label), Request(label, columns=wanted, header=header))
    for name, fault in sheet.unusable.items():
        warn(f'{fault}; until then, "{name}" is left out')
    return [dict(zip(sheet.columns, row, strict=True)) for row in sheet.rows]
