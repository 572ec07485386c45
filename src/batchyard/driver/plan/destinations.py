"""Turns the target names that a run meets into back ends."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from msgspec import structs

from batchyard.backends import backend_class, backend_names
from batchyard.backends.abilities import ContainerSettings
from batchyard.backends.base import Context
from batchyard.core.errors import InvalidInput
from batchyard.core.options import PROVISIONS, Options, parse_options
from batchyard.core.pool import Capacity, Demand
from batchyard.core.spec import matcher
from batchyard.core.targets import Target
from batchyard.runtime.protocol import is_url

if TYPE_CHECKING:
    from .provisions import Provisioner


class Destination:
    """A target in use: its back end, with its settings, defaults and overrides parsed."""

    def __init__(self, name: str, target: Target, context: Context) -> None:
        self.name = name
        self.target = target
        kind = backend_class(target.backend)
        self.defaults, faults = parse_options(target.defaults)
        self.overrides = [(matcher([name]), parse_options(some)[0]) for name, some in target.jobs]
        self._overridden: dict[tuple[Options, tuple[int, ...]], Options] = {}
        try:
            settings = kind.parse_settings(target.settings)
        except ValueError as error:
            faults.append(str(error))
        if faults:
            raise InvalidInput(*(f'target "{target.name}": {fault}' for fault in faults))
        self.backend = kind(settings, structs.replace(context, target=target.name))
        self._layout = context.layout
        self.needs_gpus = False
        self.provisioners: dict[Options, Provisioner] = {}
        """For the options of those jobs that have an image, requirements, mounts or secrets."""
        self._capacities: dict[bool, Capacity] = {}
        self._settings: dict[tuple[tuple[str, Any], ...], Any] = {(): settings}

    @property
    def capacity(self) -> Capacity:
        """What the target can hold. GPUs are slow to find, and counted only if `needs_gpus`."""
        if self.needs_gpus not in self._capacities:
            self._capacities[self.needs_gpus] = self.backend.capacity(self.needs_gpus)
        return self._capacities[self.needs_gpus]

    def overridden(self, job: str, options: Options) -> Options:
        """A job's options, with the target's overrides for jobs of its name applied."""
        chosen = tuple(at for at, (matches, _) in enumerate(self.overrides) if matches(job))
        if (key := (options, chosen)) not in self._overridden:
            for at in chosen:
                options = self.overrides[at][1].over(options)
            self._overridden[key] = options
        return self._overridden[key]

    def settings_for(self, options: Options) -> Any:
        """The target's settings with a job's overrides, ignoring those of other back ends."""
        if options.settings not in self._settings:
            known = self.backend.Settings.__struct_fields__
            ours = {
                name: value
                for name, value in options.settings
                if name in known or not _is_any_setting(name)
            }
            written = {**self.target.settings, **ours}
            self._settings[options.settings] = self.backend.parse_settings(written)
        return self._settings[options.settings]

    def grant(self, options: Options, settings: Any) -> Demand:
        """The room that a job gets here. Raises ValueError if it cannot have its provisions."""
        containers, can = ContainerSettings.within(settings), self.backend.abilities
        if options.all_ranks < options.nodes:
            raise ValueError(f"its {options.nodes} nodes need at least as many ranks")
        if options.nodes > 1 and not can.nodes:
            raise ValueError(f"a job cannot have {options.nodes} nodes; use a Slurm target")
        if options.ranks > 1 and not can.ranks:
            raise ValueError("a job cannot have ranks; ask for all its cores with cpu")
        asks = options.given & PROVISIONS or is_url(options.cwd)
        if asks or can.images or containers.containers_only:
            from .provisions import Provisioner

            self.provisioners[options] = Provisioner(options, containers, can, self._layout)
        ranks, memory = options.all_ranks, options.memory_bytes // options.ranks_per_node
        cpu = ranks * containers.granted_cpu(options.cpu, memory, self.capacity.cpu // ranks)
        return Demand(cpu, options.memory_bytes, options.gpus, options.limit)

    def bucket_workdir(self, options: Options) -> str:
        """The URL of the job's workdir, or "" for a folder of this machine."""
        return self.backend.workdir_url(self.settings_for(options))

    def bucket_prefix(self, options: Options) -> str:
        """The batch's own prefix in `bucket_workdir`, or "" if there is none."""
        workdir = self.bucket_workdir(options)
        return workdir and self._layout.prefix_in(workdir)


def _is_any_setting(name: str) -> bool:
    return any(name in backend_class(kind).Settings.__struct_fields__ for kind in backend_names())


class Destinations:
    """The destinations of a run, each made when it is first asked for."""

    def __init__(self, find_target: Callable[[str], Target], context: Context) -> None:
        """`find_target("")` is the run's own target."""
        self._find_target = find_target
        self._context = context
        self._asked: dict[str, Destination] = {}
        self._made: dict[str, Destination] = {}

    def __iter__(self) -> Iterator[Destination]:
        return iter(self._made.values())

    def __getitem__(self, name: str) -> Destination:
        """By `Destination.name`."""
        return self._made[name]

    def named(self, on: str) -> Destination:
        """By the name that a job gives."""
        if on not in self._asked:
            self._asked[on] = self.of(self._find_target(on))
        return self._asked[on]

    def of(self, target: Target) -> Destination:
        """The destination for `target`. An earlier run's with other settings gets its own."""
        name = target.name
        while name in self._made and not _same_place(self._made[name].target, target):
            name += "'"
        if name not in self._made:
            self._made[name] = Destination(name, target, self._context)
        return self._made[name]


def _same_place(one: Target, other: Target) -> bool:
    from msgspec import json

    first, second = (json.encode(t.settings, order="sorted") for t in (one, other))
    return one.backend == other.backend and first == second
