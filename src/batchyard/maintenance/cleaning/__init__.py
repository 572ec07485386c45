"""Frees a batch's workdirs of what no job needs, with or without a live driver."""

import contextlib
from collections.abc import Collection, Mapping

from batchyard.core.errors import BatchBusy, BatchyardError, explained
from batchyard.driver import folders
from batchyard.journal import workdir
from batchyard.journal.history import History
from batchyard.journal.layout import Layout
from batchyard.journal.lock import Lock, live_owner
from batchyard.journal.rows import Record
from batchyard.journal.writer import Journal
from batchyard.runtime.protocol import is_url
from batchyard.storage.moving import Partials

from .survey import Piece, Survey
from .targets import sweep
from .views import WorkdirView


def survey(layout: Layout) -> Survey:
    """What `clean` would remove now."""
    workdir.disown(layout)
    with History(layout) as history:
        found = Survey(history, has_driver=live_owner(layout.lock) is not None)
    found.pieces += found.records
    return found


def clean(layout: Layout, batch: str, agreed: Collection[str] | None = None) -> Survey:
    """Remove what can go, or those of it at the `agreed` locations. Returns what went.

    It takes the batch's lock if that is free, and looks only then: a run may have come between.
    """
    workdir.disown(layout)
    with contextlib.ExitStack() as stack:
        try:
            lock = Lock(layout.lock, f'batch "{batch}"', "clean", may_be_unnamed=True)
            stack.callback(lock.release)
        except BatchBusy:
            lock = None
        with History(layout, is_locked=bool(lock)) as history:
            open_keys = [attempt.key for attempt in history.open_attempts()]
            faults = sweep(layout, history.every_target(), open_keys) if lock else []
            kept = []
            if lock:
                Partials(layout.partials).remove_left()
                if not open_keys:
                    kept = folders.empty_lost(layout, has_writer=False)
            found = Survey(history, has_driver=lock is None)
        found.faults += faults
        found.kept += kept
        if agreed is not None:
            found.pieces = [piece for piece in found.pieces if piece.location in agreed]
        # The journal is to have what a Temp held before that goes. On a full disk it gets that
        # afterwards, and a crash in between only makes the Temp's job run again.
        records = _records_without_temps(found) if lock else {}
        with contextlib.suppress(BatchyardError):
            _write(layout, batch, lock, records)
            records = {}
        _remove(found)
        _write(layout, batch, lock, records)
        if lock and found.has_earlier_results:
            with Journal(layout, batch, lock=lock) as journal:
                journal.drop_earlier_results()
                journal.commit()
    return found


def _records_without_temps(found: Survey) -> dict[int, Record]:
    records = {}
    for piece in found.pieces:
        if piece.stock and (record := found.jobs[piece.job].record):
            # Those of an earlier success may lie in another workdir.
            if record.temps == ("" if not is_url(piece.location) else piece.location):
                record.removed = piece.stock.manifest(piece.view.contents) | (record.removed or {})
                records[piece.job] = record
    return records


def _write(layout: Layout, batch: str, lock: Lock | None, records: Mapping[int, Record]) -> None:
    if records:
        with Journal(layout, batch, lock=lock) as journal:
            for job, record in records.items():
                journal.replace_record(job, record)
            journal.commit()


def _remove(found: Survey) -> None:
    lots: dict[tuple[WorkdirView, str], list[Piece]] = {}
    for piece in found.pieces:
        # A bucket deletes many objects at once. In a folder, one refusal must not stop the rest.
        lot = piece.location if piece.stock or not is_url(piece.location) else ""
        lots.setdefault((piece.view, lot), []).append(piece)
    found.pieces = []
    for (view, _), pieces in lots.items():
        try:
            if stock := pieces[0].stock:
                stock.remove(view.contents)
            else:
                view.workdir.remove(*(name for piece in pieces for name in piece.names))
        except OSError as error:
            found.faults.append(f"cannot remove {explained(error)}")
        else:
            found.pieces += pieces
