"""Finds the jobs of earlier runs by name. Their records stay in the journal until they are needed."""

from array import array
from collections.abc import Iterator

from batchyard.core.graph import Graph
from batchyard.journal.reader import JournalReader


class StoredJobs:
    """The jobs that the journal had when the run began, with their ids and last successes."""

    def __init__(self, journal: JournalReader, graph: Graph) -> None:
        self._journal, self._graph = journal, graph
        self._ids = array("q")
        """By index, for the run's first jobs. 0 for a new one."""
        self._others: dict[str, int] = {}
        """By name: those that were not among them. They may join later, or have been renamed."""
        self._origins = array("q")
        """By id, if any job is absent: the origin of the record that it had when the run began."""
        self._reopened: dict[str, tuple[int, bytes | None]] = {}
        """By name, the id and the record of each job that is checked again."""
        self.is_empty = True

    def match(self) -> None:
        """Look up the run's first jobs, which the graph has now."""
        journal, index = self._journal, self._graph.index
        self._others, self.is_empty = {}, True
        journal.prepare_lookups("jobs")
        for name, number in journal.each_name():
            if self.is_empty:
                self._ids, self.is_empty = array("q", [0]) * len(self._graph.jobs), False
            if (job := index(name)) is None:
                self._others[name] = number
            else:
                self._ids[job] = number
        if self._others:
            self._origins = journal.origins_of_records()

    def id_of(self, name: str) -> int:
        """0 if the journal had no job of this name."""
        if name in self._reopened:
            return self._reopened[name][0]
        if self.is_empty:
            return 0
        job = self._graph.index(name)
        if job is not None and job < len(self._ids) and self._ids[job]:
            return self._ids[job]
        return self._others.get(name, 0)

    def record(self, name: str) -> bytes | None:
        """Encoded. It is asked for before the job runs, or after it was `reopened`."""
        if name in self._reopened:
            return self._reopened[name][1]
        number = self.id_of(name)
        return self._journal.encoded_record(number) if number else None

    def ids(self) -> Iterator[tuple[str, int]]:
        named = zip(self._graph.jobs.names, self._ids, strict=False)
        yield from ((name, number) for name, number in named if number)
        yield from self._others.items()

    def absent(self) -> Iterator[str]:
        """The names of those that the graph does not have."""
        return (name for name in self._others if not self._graph.has(name))

    def origin_of(self, number: int) -> int:
        """For renames, which must not depend on which jobs have run already."""
        return self._origins[number]

    def reopen(self, name: str, number: int, record: bytes | None) -> None:
        self._reopened[name] = number, record

    def hand_over(self, name: str) -> int:
        """Forget an absent job, whose history goes to another. Returns its id."""
        return self._others.pop(name)
