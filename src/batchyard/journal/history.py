"""Questions about all that a journal holds, for `clean` and `report`."""

from collections.abc import Iterator

from msgspec import Struct, json

from batchyard.core.targets import Target

from .database import explaining
from .reader import JournalReader
from .rows import Ending, Record, Request


class PastAttempt(Struct, gc=False):
    job: int
    run: int
    key: str
    submitted: float
    request: Request
    status: str | None
    """None while it is open."""
    ending: Ending | None


class PastJob(Struct, gc=False):
    id: int
    name: str
    state: str
    record: Record | None


class History(JournalReader):
    def run_starts(self) -> dict[int, float]:
        return dict(self._rows("SELECT id, started FROM runs"))

    def every_attempt(self) -> Iterator[PastAttempt]:
        """The earliest first."""
        request_of, ending_of = json.Decoder(Request).decode, json.Decoder(Ending).decode
        query = "SELECT job, run, key, submitted, request, status, ending FROM attempts ORDER BY id"
        with explaining(self.layout.journal):
            for job, run, key, submitted, request, status, ending in self._rows(query):
                ended = ending_of(ending) if ending else None
                yield PastAttempt(job, run, key, submitted, request_of(request), status, ended)

    def every_job(self) -> list[PastJob]:
        rows = self._rows("SELECT id, name, state, record FROM jobs")
        return [PastJob(id, name, state, self.record(stored)) for id, name, state, stored in rows]

    def files_in(self, folder: str) -> list[str]:
        """Those that this batch has read or made."""
        query = "SELECT path FROM files WHERE path > ? AND path < ?"
        return [path for (path,) in self._rows(query, folder + "/", folder + "0")]

    def every_target(self) -> list[Target]:
        """As each was set in any run, the latest first."""
        found: list[Target] = []
        with explaining(self.layout.journal):
            for (targets,) in self._rows("SELECT targets FROM runs ORDER BY id DESC"):
                named = json.decode(targets, type=dict[str, Target])
                found += [target for target in named.values() if target not in found]
        return found
