"""Decides which ready jobs get a target's cores, memory and GPUs next. It knows no graph."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from heapq import heapify, heappop, heappush

from msgspec import Struct, structs

from .units import counted, format_size

UNLIMITED = 1 << 62
_MOST_TIMES_PASSED = 8
"""How often smaller jobs may start ahead of a larger one before room is reserved for it."""


class Demand(Struct, frozen=True, gc=False, cache_hash=True):
    """What an attempt holds while it runs. Cores and GPUs are in thousandths."""

    cpu: int = 1000
    memory: int = 0
    gpus: int = 0
    labels: tuple[tuple[str, int], ...] = ()


class Capacity(Struct, frozen=True):
    """What a target can hold at once."""

    cpu: int = UNLIMITED
    memory: int = UNLIMITED
    jobs: int = UNLIMITED
    gpus: tuple[str, ...] | None = None
    """The devices to share out, or None where the target does that itself."""
    backlog: int = 0
    """How many short jobs the target may hold in its own queue, behind the running ones."""
    most_memory: int = UNLIMITED
    """The ceiling for doubling a job's memory."""

    def refusal(self, demand: Demand) -> str | None:
        """Why `demand` can never fit, if so."""
        if demand.cpu > self.cpu:
            return (
                f"it asks for {counted(demand.cpu / 1000, 'core')} and can never fit in "
                f"{self.cpu / 1000:g}; lower cpu, or grant more with -j"
            )
        if demand.memory > self.memory:
            asked, there = format_size(demand.memory), format_size(self.memory)
            return f"it asks for {asked} of memory and can never fit in {there}"
        if self.gpus is not None and demand.gpus > 1000 * len(self.gpus):
            asked = counted(demand.gpus / 1000, "GPU")
            return f"it asks for {asked} and can never fit in {len(self.gpus)}"
        return None


class Labels:
    """Counts the attempts under each `limit` label, across targets. The lowest limit holds."""

    def __init__(self) -> None:
        self.used: Counter[str] = Counter()
        self._most: dict[str, int] = {}

    def declare(self, demand: Demand) -> None:
        for label, most in demand.labels:
            self._most[label] = min(most, self._most.get(label, most))

    def allow(self, demand: Demand) -> bool:
        return all(self.used[label] < self._most[label] for label, _ in demand.labels)


class _Queue:
    """The ready jobs with one demand, the most urgent first."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.heap: list[tuple[float, int]] = []
        self.passed = 0

    def rank(self) -> tuple[bool, float, int, int]:
        urgency, job = self.heap[0]
        return self.passed < _MOST_TIMES_PASSED, urgency, -self.demand.cpu, job


class Pool:
    """One target's ready jobs and free room."""

    def __init__(self, capacity: Capacity, labels: Labels) -> None:
        self.capacity = capacity
        self._labels = labels
        self._cpu, self._memory, self._jobs = capacity.cpu, capacity.memory, capacity.jobs
        self._gpus = dict.fromkeys(capacity.gpus or (), 1000)
        self._queues: dict[Demand, _Queue] = {}

    def learn_gpus(self, gpus: tuple[str, ...] | None) -> None:
        """Add the target's GPUs, which are looked for only when a job first asks for one."""
        self.capacity = structs.replace(self.capacity, gpus=gpus)
        self._gpus = dict.fromkeys(gpus or (), 1000) | self._gpus

    def forgo_backlog(self) -> None:
        """Stop using the target's own queue, which does not count inherited attempts' room."""
        self.capacity = structs.replace(self.capacity, backlog=0)

    def offer(self, job: int, demand: Demand, priority: float) -> None:
        queue = self._queues.get(demand) or self._queues.setdefault(demand, _Queue(demand))
        heappush(queue.heap, (-priority, job))

    def withdraw(self, jobs: Collection[int]) -> None:
        for queue in list(self._queues.values()):
            queue.heap = [entry for entry in queue.heap if entry[1] not in jobs]
            heapify(queue.heap)
            if not queue.heap:
                del self._queues[queue.demand]

    def withdraw_all(self) -> list[int]:
        jobs = [job for queue in self._queues.values() for _, job in queue.heap]
        self._queues.clear()
        return jobs

    def hold(self, demand: Demand, devices: tuple[str, ...], sign: int = 1) -> None:
        self._cpu -= sign * demand.cpu
        self._memory -= sign * demand.memory
        self._jobs -= sign
        for device in devices:
            if device in self._gpus:
                self._gpus[device] -= sign * min(demand.gpus, 1000)
        for label, _ in demand.labels:
            self._labels.used[label] += sign

    def release(self, demand: Demand, devices: tuple[str, ...]) -> None:
        self.hold(demand, devices, -1)

    def grants(self, rounds: Callable[[int], int]) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Take out each job that may be submitted now, with its GPUs, and hold room for it.

        What a job is waiting for is reserved from the jobs behind it, so that it is not starved.
        `rounds` says how many of a job's group may wait at the target behind each running one.
        """
        while self._queues and (choice := self._choose(rounds)):
            queue, devices = choice
            _, job = heappop(queue.heap)
            self.hold(queue.demand, devices)
            queue.passed = 0
            if not queue.heap:
                del self._queues[queue.demand]
            for other in self._queues.values():
                if other is not queue and _is_larger(other.demand, queue.demand):
                    other.passed += 1
            yield job, devices

    def _choose(self, rounds: Callable[[int], int]) -> tuple[_Queue, tuple[str, ...]] | None:
        queues = list(self._queues.values())
        if len(queues) > 1:
            queues.sort(key=_Queue.rank)
        capacity = self.capacity
        memory_kept = gpus_kept = False
        for queue in queues:
            demand = queue.demand
            if demand.labels and not self._labels.allow(demand):
                continue
            if (memory_kept and demand.memory) or (gpus_kept and demand.gpus):
                continue
            devices = self._devices(demand.gpus) if demand.gpus else ()
            backlog = 0
            if capacity.backlog and not demand.gpus:
                at_once = min(capacity.jobs, capacity.cpu // demand.cpu)
                backlog = min(capacity.backlog, at_once * rounds(queue.heap[0][1]))
            if devices is None:
                gpus_kept = True
            elif demand.memory and demand.memory > self._memory + backlog * demand.memory:
                memory_kept = True
            elif demand.cpu > self._cpu + backlog * demand.cpu or self._jobs + backlog < 1:
                return None
            else:
                return queue, devices
        return None

    def _devices(self, gpus: int) -> tuple[str, ...] | None:
        if self.capacity.gpus is None:
            return ()
        # The fullest first, so that shares leave whole devices free.
        free = sorted(
            (device for device, left in self._gpus.items() if left >= min(gpus, 1000)),
            key=self._gpus.__getitem__,
        )
        count = max(gpus // 1000, 1)
        return tuple(free[:count]) if len(free) >= count else None


def _is_larger(one: Demand, other: Demand) -> bool:
    return one.cpu > other.cpu or one.memory > other.memory or one.gpus > other.gpus
