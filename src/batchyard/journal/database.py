"""Opens a journal's SQLite file as is safe on its file system, and explains its errors."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from batchyard.core.errors import BatchyardError, InvalidInput

from .filesystem import Sharing, sharing_of
from .layout import Layout
from .lock import live_owner
from .rows import ADDED_IN_2, MIGRATION, SCHEMA, VERSION
from .sharing import require_access


def damaged(path: str, cause: object) -> BatchyardError:
    return BatchyardError(
        f'the journal "{path}" is damaged ({cause}). No published output is affected. '
        "Restore it from a copy, or move it away to start afresh: every job then runs again, "
        "unless `run --accept '*'` keeps its outputs, and an existing output that differs is "
        "moved aside, not overwritten"
    )


@contextmanager
def explaining(path: str) -> Iterator[None]:
    from msgspec import DecodeError

    try:
        yield
    except (DecodeError, UnicodeDecodeError) as error:
        raise damaged(path, error) from None
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
            raise damaged(path, error) from None
        cause = "the disk is full" if _is_full(path) or name == "SQLITE_FULL" else str(error)
        raise BatchyardError(
            f'cannot use the journal "{path}": {cause}. Nothing published is lost, and running '
            "jobs go on; when that is mended, run the same command again"
        ) from None


def _is_full(path: str) -> bool:
    try:
        status = os.statvfs(os.path.dirname(path))
    except OSError:
        return False
    return status.f_bavail * status.f_frsize < 65536


def _connect(path: str, query: str) -> sqlite3.Connection:
    escaped = "".join(f"%{byte:02x}" for byte in os.fsencode(path))
    return sqlite3.connect(
        f"file:{escaped}?{query}",
        uri=True,
        timeout=60,
        isolation_level=None,
        check_same_thread=False,
    )


def _version(database: sqlite3.Connection, path: str) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise InvalidInput(
            f'the journal "{path}" has format {version}, and this batchyard knows {VERSION}; '
            "upgrade batchyard"
        )
    return version


def in_memory() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    database.executescript(SCHEMA)
    return database


def open_to_write(path: str, sharing: Sharing) -> sqlite3.Connection:
    """The caller holds the batch's lock."""
    if not os.path.exists(path):
        # The log of a journal that was moved away must not be played into a new one.
        for suffix in ("-wal", "-shm", "-journal"):
            if os.path.exists(path + suffix):
                os.unlink(path + suffix)
        # SQLite's own files are never writable by a group. Its logs take this one's mode.
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o666))
    no_locks = sharing is Sharing.LOCKS_DO_NOT_SPAN
    try:
        database = _connect(path, "mode=rwc")
        version = _version(database, path)
    except sqlite3.OperationalError:
        if not no_locks:
            raise
        database = _connect(path, "mode=rwc&nolock=1")
        version = _version(database, path)
    if not version:
        # Nothing is at stake yet, and a sync costs as much as a dozen jobs.
        database.execute("PRAGMA synchronous = OFF")
    # WAL needs memory that all users of the file share, which a network cannot give.
    is_local = sharing is Sharing.LOCAL
    database.execute(f"PRAGMA journal_mode = {'WAL' if is_local else 'TRUNCATE'}")
    if not version:
        database.executescript(SCHEMA)
    database.execute(f"PRAGMA synchronous = {'NORMAL' if is_local else 'FULL'}")
    if version == 1:
        database.executescript(MIGRATION)
    return database


def open_to_read(layout: Layout, is_locked: bool = False) -> sqlite3.Connection:
    """Leaves no trace. A batch that has never run reads as an empty journal.

    `is_locked` says that the caller has the batch's lock, so that nobody is writing.
    """
    require_access(layout.state)
    path = layout.journal
    if not os.path.exists(path):
        return in_memory()
    unfinished = any(
        os.path.exists(path + suffix) and os.path.getsize(path + suffix)
        for suffix in ("-wal", "-journal")
    )
    if not is_locked and live_owner(layout.lock):
        query = "mode=ro"
    elif not unfinished:
        query = "immutable=1"
    else:
        # Only a writer can roll back what a dead driver left half done.
        query = "mode=ro" if os.path.exists(path + "-wal") else "mode=rw"
    try:
        database = _connect(path, query)
        version = _version(database, path)
    except sqlite3.OperationalError:
        if sharing_of(layout.folder) is not Sharing.LOCKS_DO_NOT_SPAN:
            raise
        database = _connect(path, "immutable=1")
        version = _version(database, path)
    if version == 1:
        # A reader must not migrate it. Empty tables in memory stand in for those that it lacks.
        database.execute("PRAGMA temp_store = MEMORY")
        database.executescript("".join(f"CREATE TEMP TABLE {table};" for table in ADDED_IN_2))
    if version:
        return database
    database.close()
    return in_memory()
