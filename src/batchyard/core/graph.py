"""Works out which job needs which, from their files, and finds what is wrong with the whole."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import compress, count, groupby, islice
from operator import attrgetter, itemgetter

from .footprint import Footprint, upward
from .spec import FileSpec, JobSpec, files_of
from .specs import Specs

_FEW = 100
"""Fewer jobs than this are not worth a pass over all the paths of the graph."""


def _read_by(spec: JobSpec) -> list[str]:
    return [*(path for _, _, path in files_of(spec.inputs)), *spec.options.files]


class Graph:
    """Jobs by index, with their edges. It can grow while a batch runs.

    `locate` gives the one absolute spelling of a path, so that two routes to a file meet.
    `follow` does the same for an input that is itself a link.
    """

    def __init__(
        self, locate: Callable[[str], str], follow: Callable[[str], str] | None = None
    ) -> None:
        self.jobs = Specs()
        self.parents: list[tuple[int, ...]] = []
        self.order: list[int] = []
        """Every job after its parents."""
        self.sources: dict[str, tuple[int, FileSpec]] = {}
        """Inputs that no job makes, each with a job that reads it (one that must, if any)."""
        self._locate = locate
        self._follow = follow or locate
        self._names: dict[str, int] = {}
        self._makers: dict[str, int] = {}
        """By an output's located spelling, without `_inside`, and by its maker's. Most readers
        spell it as the maker does, and for most outputs the two are the same."""
        self._inside = locate(".") + "/"
        self._makers_below: dict[str, list[int]] = {}
        self._output_folders: dict[str, list[int]] = {}
        self._plain_folders: dict[str, list[int]] = {}
        """Those of them with several outputs whose paths need no locating, as these spell them."""
        self._children: list[list[int]] = []
        self._logs: dict[str, int] = {}
        self._log_paths = Footprint()
        self._gathered: dict[str, int] = {}
        """The input directories that jobs write into, each with its first reader."""
        self._written, self._sourced = Footprint(), Footprint()
        self._traced = 0
        """How many jobs those two cover."""

    def extend(self, specs: Sequence[JobSpec]) -> list[str]:
        """Add jobs. Returns the faults; with any, the new jobs must not be run."""
        first = len(self.jobs)
        self.jobs.extend(Specs.of(specs))
        # One list, so that all tables share one object for each index.
        new = list(range(first, len(self.jobs)))
        names, kinds = self.jobs.names, self.jobs.kinds
        faults: list[str] = []
        for job in new:
            if (twin := self._names.setdefault(names[job], job)) != job:
                faults.append(self.jobs[job].fault(f"another job has this name{self._at(twin)}"))
            if kinds[job].outputs:
                self._claim_outputs(job, faults)
        may_clash = not first or len(specs) > _FEW or self._touches_others(first)
        if may_clash:
            self._makers_below.clear()
            faults += self._nested_outputs(first)
            faults += self._outputs_already_read()
        backward = True
        for job in new:
            parents = self._find_parents(job, faults) if self.jobs.may_have_parents(job) else ()
            self.parents.append(parents)
            if parents and parents[-1] > job:
                backward = False
        faults += self._claim_logs(first)
        if self._logs and (may_clash or self._may_read_a_log(first)):
            faults += self._misplaced_logs()
        if backward:
            self.order += new
        else:
            faults += self._sort(first)
        return faults

    def retract(self, first: int) -> None:
        """Take out the jobs from `first` on, which were refused."""
        self.jobs.truncate(first)
        del self.parents[first:]
        self.order[:] = [job for job in self.order if job < first]
        for claims in (self._names, self._makers, self._logs, self._gathered):
            for key in [key for key, job in claims.items() if job >= first]:
                del claims[key]
        for path in [path for path, (job, _) in self.sources.items() if job >= first]:
            del self.sources[path]
        folders = (
            (f, [job for job in jobs if job < first]) for f, jobs in self._output_folders.items()
        )
        self._output_folders = {folder: jobs for folder, jobs in folders if jobs}
        self._plain_folders.clear()
        self._makers_below.clear()
        self._traced = min(self._traced, first)

    def sources_from(self, number: int) -> list[tuple[str, tuple[int, FileSpec]]]:
        """The items of `sources` from this one on, without a walk through the earlier ones."""
        return list(islice(reversed(self.sources.items()), len(self.sources) - number))[::-1]

    def _touches_others(self, first: int) -> bool:
        """Whether a job from `first` on writes at, in or around a path that is used already."""
        touches = False
        for job in range(self._traced, len(self.jobs)):
            spec = self.jobs[job]
            for path in _read_by(spec):
                if job < first and path in self.sources:
                    self._sourced.add(self._locate(path))
            for path in [*(p for _, _, p in files_of(spec.outputs)), *filter(None, [spec.log])]:
                where = self._locate(path)
                if job >= first:
                    touches |= self._written.overlaps(where) or self._sourced.overlaps(where)
                self._written.add(where)
        self._traced = first  # Which inputs of the new jobs are sources is not known yet.
        return touches

    def _routes(self, path: str) -> tuple[str, str]:
        return self._locate(path), self._follow(path)

    def _may_read_a_log(self, first: int) -> bool:
        """Whether a job from `first` on reads at a log, or has its log in a gathered directory."""
        for spec in self.jobs[first:]:
            routes = (route for path in _read_by(spec) for route in self._routes(path))
            around = upward(self._locate(spec.log)) if spec.log else ()
            if any(map(self._log_paths.overlaps, routes)) or self._gathered.keys() & around:
                return True
        return False

    @property
    def output_folders(self) -> Mapping[str, Sequence[int]]:
        """Each folder that holds outputs, by its absolute spelling, with their makers."""
        return self._output_folders

    def has(self, name: str) -> bool:
        return name in self._names

    def index(self, name: str) -> int | None:
        return self._names.get(name)

    def makers_of(self, path: str) -> Sequence[int]:
        """The job that makes `path` or a directory around it, or those that write into it."""
        if (maker := self._makers.get(path)) is not None:
            return (maker,)
        makers = self._makers_at(self._locate(path))
        return makers or self._makers_at(self._follow(path))

    def overlap(self, read: str, output: str) -> bool:
        """Whether an input is an output, lies in it or holds it."""
        where = self._locate(output) + "/"
        routes = (self._locate(read) + "/", self._follow(read) + "/")
        return any(route.startswith(where) or where.startswith(route) for route in routes)

    def feeders(self, job: int, *, required: bool = False) -> set[int]:
        """The parents whose files or results `job` reads, or only those it cannot do without."""
        spec = self.jobs[job]
        found = {parent for parent, listed in spec.results_needed() if not (required and listed)}
        for variable, file, path in files_of(spec.inputs):
            if not required or (variable.shape == "one" and not file.optional):
                found.update(self.makers_of(path))
        for path in spec.options.files:
            found.update(self.makers_of(path))
        if spec.expand:
            found.update(spec.after)
        return found

    def children(self, job: int) -> Sequence[int]:
        """The jobs that wait for `job`. Few runs ask, so they are worked out only now."""
        children, first = self._children, len(self._children)
        children += ([] for _ in range(first, len(self.parents)))
        for child in range(first, len(children)):
            for parent in self.parents[child]:
                children[parent].append(child)
        return children[job]

    def with_ancestors(self, jobs: Iterable[int], but: Container[int] = ()) -> list[int]:
        """`jobs` and all that they need, parents first. The search stops at those in `but`."""
        found = set(jobs)
        stack = list(found)
        while stack:
            for parent in self.parents[stack.pop()]:
                if parent not in found and parent not in but:
                    found.add(parent)
                    stack.append(parent)
        latest = (job for job in reversed(self.order) if job in found)
        return list(islice(latest, len(found)))[::-1]

    def _at(self, job: int) -> str:
        place = self.jobs[job].place
        return f" ({place})" if place else ""

    def _claim_outputs(self, job: int, faults: list[str]) -> None:
        makers, folders = self._makers, self._output_folders
        for path in self.jobs.output_paths(job):
            stem = path[: path.rfind("/") + 1]
            neighbours = self._plain_folders.get(stem)
            if neighbours and not self._makers_below and path not in makers:
                makers[path] = job
                neighbours.append(job)
                continue
            where = self._locate(path)
            other = makers.get(key := where.removeprefix(self._inside))
            if other is None:
                makers[path] = job
                if key != path:
                    makers[key] = job
                folder = where.rpartition("/")[0]
                if folder in folders:
                    folders[folder].append(job)
                    if key == path:
                        self._plain_folders[stem] = folders[folder]
                else:
                    folders[folder] = [job]
                for above in upward(folder) if self._makers_below else ():
                    self._makers_below.setdefault(above, []).append(job)
            elif other == job:
                faults.append(self.jobs[job].fault(f'"{path}" is named twice among its outputs'))
            else:
                name = self.jobs[other].name + '"' + self._at(other)
                cause = f'output "{path}" is also an output of job "{name}'
                faults.append(self.jobs[job].fault(cause))

    def _claim_logs(self, first: int) -> Iterator[str]:
        for job in compress(count(first), map(attrgetter("log"), self.jobs.kinds[first:])):
            spec = self.jobs[job]
            self._log_paths.add(where := self._locate(spec.log))
            if (twin := self._logs.setdefault(where, job)) != job:
                yield spec.fault(f'"{spec.log}" is also the log of job "{self.jobs[twin].name}"')

    def _misplaced_logs(self) -> Iterator[str]:
        """A log is written after its job has settled, so no reader could wait for it."""
        read = {at: job for path, (job, _) in self.sources.items() for at in self._routes(path)}
        read |= self._gathered
        for where, job in self._logs.items():
            if where in read or self._makers_at(where):
                yield self.jobs[job].fault(
                    f'its log "{self.jobs[job].log}" is an input, or is or overlaps an output; '
                    "give the log a place of its own"
                )
            elif folder := next(filter(read.__contains__, upward(where)), None):
                yield self.jobs[job].fault(
                    f'its log "{self.jobs[job].log}" lies in a directory that job '
                    f'"{self.jobs.names[read[folder]]}" reads; put the log elsewhere or, if that '
                    "job needs it, write it as an output"
                )

    def _nested_outputs(self, first: int) -> Iterator[str]:
        for folder, jobs in self._output_folders.items():
            owner = self._owner(folder)
            if owner is not None and max(owner, jobs[-1]) >= first:
                yield self.jobs[jobs[-1]].fault(
                    f'it has an output in "{folder}", which is or lies in an output of job '
                    f'"{self.jobs[owner].name}"; give each output a place of its own'
                )

    def _outputs_already_read(self) -> Iterator[str]:
        """An earlier job took the path for one that no job makes, so it has not waited."""
        for path, (reader, _) in self.sources.items():
            if makers := self._makers_at(self._locate(path)):
                yield self.jobs[reader].fault(
                    f'it reads "{path}", where "{self.jobs[makers[0]].name}" writes, which came up '
                    "only during the run; name that output with from or all, not by its path, "
                    "or in Python add the writer first"
                )

    def _owner(self, where: str) -> int | None:
        while where:
            if (job := self._makers.get(where.removeprefix(self._inside))) is not None:
                return job
            where = where[: max(where.rfind("/"), 0)]
        return None

    def _makers_at(self, where: str) -> Sequence[int]:
        if (owner := self._owner(where)) is not None:
            return (owner,)
        if not self._makers_below:
            for folder, jobs in self._output_folders.items():
                while folder:
                    self._makers_below.setdefault(folder, []).extend(jobs)
                    folder = folder[: max(folder.rfind("/"), 0)]
        return self._makers_below.get(where, ())

    def _find_parents(self, job: int, faults: list[str]) -> tuple[int, ...]:
        spec = self.jobs[job]
        found = list(spec.after)
        for param in spec.params:
            for item in param.items:
                if type(item) is not str:
                    found.append(item.job)
        if spec.call and spec.call.needs:
            found += [need.job for need in spec.call.needs]
        for variable in spec.inputs:
            for file in variable.items:
                for path in file.members:
                    if (maker := self._makers.get(path, job)) != job:
                        found.append(maker)
                    else:
                        found += self._read(job, file, path, faults)
        for path in spec.options.files:
            found += self._read(job, FileSpec(path), path, faults)
        found.sort()
        return tuple(map(itemgetter(0), groupby(found)) if len(found) > 1 else found)

    def _read(self, job: int, file: FileSpec, path: str, faults: list[str]) -> Sequence[int]:
        makers = () if path in self.sources else self.makers_of(path)
        if not makers:
            if path not in self.sources or self.sources[path][1].optional:
                self.sources[path] = (job, file)
        elif job in makers:
            faults.append(
                self.jobs[job].fault(
                    f'"{path}" is an input, and it is or overlaps one of the job\'s own outputs; '
                    "write the output to another place"
                )
            )
            return ()
        elif self._makers_below:
            for route in filter(self._makers_below.__contains__, self._routes(path)):
                self._gathered.setdefault(route, job)
        return makers

    def _sort(self, first: int) -> Iterator[str]:
        """Order the new jobs by a depth-first walk without recursion, and report each cycle."""
        seen = bytearray(len(self.jobs))
        in_cycle: set[int] = set()
        for start in range(first, len(self.jobs)):
            if seen[start]:
                continue
            seen[start] = True
            path = {start: iter(self.parents[start])}
            while path:
                job = next(reversed(path))
                for parent in path[job]:
                    if parent in path and parent not in in_cycle:
                        cycle = list(path)[list(path).index(parent) :]
                        in_cycle.update(cycle)
                        yield self._cycle(cycle)
                    elif parent >= first and not seen[parent]:
                        seen[parent] = True
                        path[parent] = iter(self.parents[parent])
                        break
                else:
                    self.order.append(path.popitem()[0])

    def _cycle(self, cycle: list[int]) -> str:
        names = [self.jobs[job].name for job in (*cycle, cycle[0])]
        if len(names) > 12:
            names[6:-5] = [f"({len(names) - 11:,} more)"]
        return self.jobs[cycle[0]].fault(f"a cycle, each needing the next: {' -> '.join(names)}")
