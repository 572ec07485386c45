"""What the journal stores, and its tables. A change here needs a new `VERSION` and a migration."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw, Struct

from batchyard.core.arguments import ShownCall
from batchyard.core.pool import Demand
from batchyard.core.report import Tally

VERSION = 2

ADDED_IN_2 = (
    "origins (id INTEGER PRIMARY KEY, job INTEGER NOT NULL, origin BLOB NOT NULL)",
    "scripts (digest TEXT PRIMARY KEY, script TEXT NOT NULL)",
    "results (job INTEGER, fingerprint TEXT, record BLOB NOT NULL, PRIMARY KEY (job, fingerprint))",
    "replicates (key TEXT, job INTEGER, number INTEGER NOT NULL, PRIMARY KEY (key, job))",
    "globs (pattern TEXT PRIMARY KEY, paths BLOB NOT NULL)",
)
"""Tables. All else that version 2 adds are fields with defaults, at the ends of rows."""
_NEW_TABLES = "".join(f"CREATE TABLE {table};" for table in ADDED_IN_2)
MIGRATION = f"BEGIN; {_NEW_TABLES} PRAGMA user_version = {VERSION}; COMMIT;"

SCHEMA = f"""
BEGIN;
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, batch TEXT NOT NULL, token TEXT NOT NULL, host TEXT NOT NULL,
    boot TEXT NOT NULL, pid INTEGER NOT NULL, started REAL NOT NULL, active REAL NOT NULL,
    ended REAL, tally BLOB NOT NULL, targets BLOB NOT NULL
);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL, run INTEGER NOT NULL, grp TEXT NOT NULL,
    state TEXT NOT NULL, attempts INTEGER NOT NULL, why TEXT NOT NULL, exit_code INTEGER,
    key TEXT NOT NULL, reason TEXT, message TEXT, record BLOB
);
CREATE INDEX failed_jobs ON jobs (run) WHERE state = 'failed';
CREATE TABLE attempts (
    id INTEGER PRIMARY KEY, job INTEGER NOT NULL, run INTEGER NOT NULL, key TEXT NOT NULL,
    submitted REAL NOT NULL, request BLOB NOT NULL, status TEXT, ending BLOB
);
CREATE INDEX open_attempts ON attempts (id) WHERE status IS NULL;
CREATE TABLE files (
    path TEXT PRIMARY KEY, stamp TEXT NOT NULL, digest TEXT NOT NULL, made TEXT NOT NULL,
    seen REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE graphs (run INTEGER NOT NULL, part BLOB NOT NULL);
CREATE TABLE functions (digest TEXT PRIMARY KEY, parts BLOB NOT NULL) WITHOUT ROWID;
{_NEW_TABLES}
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Record(Struct, array_like=True, omit_defaults=True, gc=False):
    """A job's last success: all that is needed to reuse it."""

    fingerprint: Raw
    key: str
    seconds: float
    outputs: list[str | None] = []
    """A digest for each single output."""
    result: Any = None
    untracked_imports: dict[str, str] = {}
    """By path, digests of the user's code that it loaded and its fingerprint does not cover."""
    memory: tuple[int, int] | None = None
    """What was asked for and what worked, if a memory kill made them differ."""
    arguments: dict[str, int] | None = None
    """A checksum for each of a call's, unless it has only one and that has no name."""
    temps: str = ""
    """The URL of its `Temp` outputs, if its workdir was in a bucket."""
    removed: dict[str, str] | None = None
    """What was cleaned out of their folder, by name (a directory's ends in /), with the digests
    of the members that jobs have read."""
    packages: dict[str, str] | None = None
    """The version of each installed distribution that its function imported."""
    shown: ShownCall | None = None
    """A Python job's arguments, for people."""
    declared: dict[str, Any] | None = None
    """The paths of its outputs by name, as `Variable.paths` gives them."""
    installed: tuple[str, str] | None = None
    """The platform of its `requirements`, and a digest of the versions that they came to."""
    origin: int = 0
    """The id of its `Origin`. A record of version 1 gets one when it is first reused."""
    accepted: bool = False
    """Whether `--accept` wrote it, with no attempt. Its `Temp` outputs were then never made."""
    stand_ins: Sequence[str | None] = ()
    """For each of `outputs` that is a Temp above accepted jobs: what counts as its digest in
    fingerprints. So making that Temp at last, for a new reader, reruns no accepted job."""
    linked: str = ""
    """The key of the store's entry, if its `Temp` outputs are links into that."""


class Origin(Struct, omit_defaults=True, gc=False):
    """What made one result. It is never changed, and outlives `clean` and later results."""

    how: str = "ran"
    """Or "accepted", "restored", or "assumed" for a job above accepted ones that did not run."""
    key: str = ""
    user: str = ""
    host: str = ""
    platform: str = ""
    started: float = 0.0
    seconds: float = 0.0
    script: str = ""
    """Its digest, in the table `scripts`."""
    call: ShownCall | None = None
    params: dict[str, Any] = {}
    options: dict[str, Any] = {}
    """Those that can change a result. `secrets` is not among them."""
    provider_id: str = ""
    image_digest: str = ""
    environment: str = ""
    """The digest of its locked packages, in the table `functions`."""
    packages: dict[str, str] = {}
    inputs: list[tuple[str, str, bool]] = []
    """Each path and digest, and whether it is a required input that no job makes."""
    outputs: list[tuple[str, str | None]] = []
    parents: list[int] = []
    """The origins of the files and results that it read."""
    made_in: tuple[str, str, str] | None = None
    """If it was restored: the project, the batch and the job that made it."""


class Cause(Struct, array_like=True, gc=False):
    """One reason why a job was not reused."""

    text: str
    makers: list[str]
    """The jobs that made what it names."""


class Directory(Struct, array_like=True, frozen=True, gc=False):
    """A directory input as an attempt was given it."""

    stamp: str
    digest: str
    outline: str
    """As a `Walk` has it."""


class Request(Struct, array_like=True, omit_defaults=True, gc=False):
    """What an attempt was submitted as."""

    fingerprint: str
    """Its digest, with stand-ins for late digests. "" if the attempt only hashes files."""
    target: str
    demand: Demand
    devices: tuple[str, ...]
    why: str
    causes: Sequence[Cause] = ()
    """If the job had changed: what `why` sums up."""
    provider_id: str = ""
    """The id of its job at the provider, or of its worker's. It is added once it is known."""
    late: Sequence[str] = ()
    """The paths that the attempt hashes."""
    directories: Mapping[str, Directory] = {}


class Ending(Struct, array_like=True, gc=False):
    started: float | None
    seconds: float | None
    cpu_seconds: float | None
    peak_memory: int | None
    exit_code: int | None
    message: str | None


class OpenAttempt(Struct, gc=False):
    """An attempt that was submitted, and whose end no driver has dealt with."""

    id: int
    job: int
    run: int
    key: str
    request: Request


class AttemptRow(OpenAttempt, gc=False):
    """Any attempt. One that is open has no status."""

    submitted: float
    status: str | None
    ending: Ending | None


class GraphPart(Struct, array_like=True, gc=False):
    """Jobs that joined the last run together. They name each other by their index in the batch."""

    indexes: Sequence[int]
    ids: Sequence[int]
    parents: Sequence[Sequence[int]]
    places: Sequence[tuple[str, Demand]]
    """Each target and demand that occurs."""
    placed: Sequence[int]
    """Which of those each job has. Empty if there is only one."""
    shown: list[Raw] = []
    """Each job's `ShownCall` or null, to be decoded when it is needed. Empty if none has one."""


class RunRow(Struct):
    id: int
    batch: str
    token: str
    host: str
    boot: str
    pid: int
    started: float
    active: float
    ended: float | None
    tally: Tally
