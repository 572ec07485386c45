"""Builds, versions and parses the records and keys that cross a process, and tells URL from path.

`records` has their fields; `arrays` and `pools` say where in a workdir they lie.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .records import Attempt, Outcome, Status

FORMAT = 1
"""The version of every record. A reader ignores keys that it does not know, so adding one is free."""
STAGING_PREFIX = "BATCHYARD_STAGING_"
"""Begins the names of variables that transfers use, and that no job inherits."""
SPEC = "attempt.json"
"""In a failed attempt's folder: the attempt itself, from which `debug` rebuilds it."""
LOGS = ("stdout", "stderr", "script", "steps")
"""In an attempt's folder: what is copied to the driver, for people to read."""
LISTED = "listed:"
"""Begins a digest that stands for a filesystem's own checksum, as nobody has read the contents."""
SIDE_BY_SIDE = "inputs"
"""In an attempt's slot: the folder of the option `stage_in`."""
SQUEUE, SPOOL, SLURM_JOB = "BATCHYARD_NODE_SQUEUE", "BATCHYARD_NODE_SPOOL", "BATCHYARD_NODE_JOB"
"""Variables that a Slurm script sets before a target's setup: squeue, slurmd's spool, the job's id."""
SCRIPT_LIBRARIES = "BATCHYARD_NODE_LIBRARIES"
"""`LD_LIBRARY_PATH` as a target's setup left it, if our Python needed more."""
ACTIVATION = "conda-meta/batchyard-activate.sh"
"""In a conda environment: what activates it. It is written last, and so says that all is there."""


class NewerFormat(Exception):
    """A later batchyard wrote the record. The user must upgrade, as guessing could lose work."""

    def __init__(self, location: str) -> None:
        super().__init__(f'"{location}" was written by a newer batchyard; upgrade this one')


def needs_supervisor(attempt: Attempt) -> bool:
    """Any provision does, but for a conda environment that is ready to be activated."""
    if (provisions := attempt.get("provisions")) is None:
        return False
    return provisions.keys() != {"conda"} or "unfinished" in provisions["conda"]


def versioned(**fields: Any) -> Any:
    """A record of any kind, in this version."""
    return {"format": FORMAT, **fields}


def attempt(key: str, job: str, folder: str, cpu: int) -> Attempt:
    return {"format": FORMAT, "key": key, "job": job, "folder": folder, "cpu": cpu}


def outcome(key: str, status: Status = "ok", message: str | None = None) -> Outcome:
    """
    >>> outcome("a1-7", "lost", "its node died")
    {'format': 1, 'key': 'a1-7', 'status': 'lost', 'message': 'its node died'}
    """
    record: Outcome = {"format": FORMAT, "key": key, "status": status}
    if message is not None:
        record["message"] = message
    return record


def is_newer(record: Any) -> bool:
    return bool(record.get("format", FORMAT) > FORMAT)


def parsed(data: bytes, location: str, decode: Callable[[bytes], Any] | None = None) -> Any:
    """The record in `data`. Raises `NewerFormat`, or ValueError if it is torn or no record."""
    if decode is None:
        import json

        decode = json.loads
    if not isinstance(record := decode(data), dict):
        raise ValueError(f'"{location}" holds no record')
    if is_newer(record):
        raise NewerFormat(location)
    return record


def key_of(token: str, number: int | str) -> str:
    """The key of an attempt, or the name of an array: its run's token, and something of its own."""
    return f"{token}-{number}"


def token_of(key: str) -> str:
    """
    >>> token_of("4f2a-17"), number_of("4f2a-17")
    ('4f2a', 17)
    """
    return key.rpartition("-")[0]


def number_of(key: str) -> int:
    return int(key.rpartition("-")[2])


def scheme_of(location: str) -> str:
    """That of a URL, or "" for a path.

    >>> scheme_of("gs://bucket/a"), scheme_of("odd/gs://a"), scheme_of("/a")
    ('gs', '', '')
    """
    scheme, found, _ = location.partition("://")
    return scheme if found and "/" not in scheme else ""


def is_url(location: str) -> bool:
    return "://" in location and bool(scheme_of(location))


def is_web(location: str) -> bool:
    """Whether it is on a web server, which can be read but neither listed nor written."""
    return scheme_of(location).lower() in ("http", "https")


def machine() -> tuple[str, str]:
    """This host's name, and its platform, as in "linux-x86_64"."""
    system = os.uname()
    return system.nodename, f"{system.sysname.lower()}-{system.machine}"
