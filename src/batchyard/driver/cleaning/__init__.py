"""Frees a batch's workdirs of what no job needs, with or without a live driver."""

import contextlib
from collections.abc import Collection

from batchyard.core.errors import BatchBusy, explained
from batchyard.journal.history import History
from batchyard.journal.layout import Layout
from batchyard.journal.lock import live_owner
from batchyard.journal.writer import Journal

from .shelves import Shelf
from .survey import Piece, Survey
from .targets import sweep


def survey(layout: Layout) -> Survey:
    """What `clean` would remove now."""
    with History(layout) as history:
        found = Survey(history, has_driver=live_owner(layout.lock) is not None)
    found.pieces += found.records
    return found


def clean(layout: Layout, batch: str, agreed: Collection[str] | None = None) -> Survey:
    """Remove what can go, or those of it at the `agreed` locations. Returns what went.

    It takes the batch's lock if that is free, and looks only then: a run may have come between.
    """
    with contextlib.ExitStack() as stack:
        try:
            journal = stack.enter_context(Journal(layout, batch))
        except BatchBusy:
            journal = None
        with History(layout) as history:
            open_keys = [attempt.key for attempt in history.open_attempts()]
            faults = sweep(layout, history.every_target(), open_keys) if journal else []
            found = Survey(history, has_driver=journal is None)
        found.faults += faults
        if agreed is not None:
            found.pieces = [piece for piece in found.pieces if piece.location in agreed]
        if journal:
            _note_temps(journal, found)
        _remove(found)
    return found


def _note_temps(journal: Journal, found: Survey) -> None:
    """The journal must have what a Temp held before that goes."""
    for piece in found.pieces:
        if piece.stock and (record := found.jobs[piece.job].record):
            # Those of an earlier success may lie in another workdir.
            if record.temps == ("" if piece.location[0] == "/" else piece.location):
                record.removed = piece.stock.manifest(piece.shelf.contents) | (record.removed or {})
                journal.replace_record(piece.job, record)
    journal.commit()


def _remove(found: Survey) -> None:
    lots: dict[tuple[Shelf, str], list[Piece]] = {}
    for piece in found.pieces:
        # A bucket deletes many objects at once. In a folder, one refusal must not stop the rest.
        lot = piece.location if piece.stock or piece.location[0] == "/" else ""
        lots.setdefault((piece.shelf, lot), []).append(piece)
    found.pieces = []
    for (shelf, _), pieces in lots.items():
        try:
            if stock := pieces[0].stock:
                stock.remove(shelf.contents)
            else:
                shelf.remove([name for piece in pieces for name in piece.names])
        except OSError as error:
            found.faults.append(f"cannot remove {explained(error)}")
        else:
            found.pieces += pieces
