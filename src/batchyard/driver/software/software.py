"""Finds what each job needs, and the slow work that must come before its check and its start."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from batchyard.backends.abilities import ContainerSettings
from batchyard.backends.base import Context
from batchyard.core.errors import InvalidInput, explained
from batchyard.core.options import Options
from batchyard.core.spec import JobSpec
from batchyard.core.units import counted
from batchyard.environments import store
from batchyard.environments.lock_file import LockFile
from batchyard.environments.recipes import read_recipe
from batchyard.environments.requirements_file import is_direct, read_requirements
from batchyard.environments.solutions import VARIANT, Solutions, not_locked
from batchyard.environments.tasks import Build, Pull, TaskFailed, Tasks, without_credentials
from batchyard.readers.text import quoted, warn
from batchyard.runtime.containers import engines
from batchyard.runtime.setup.conda import this_platform
from batchyard.runtime.setup.requirements import indexes_in

from .library import link_library
from .needs import PYTHON, Environment, Packages

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Attempt, Provisions

    from ..plan.placements import Placements

Work = dict[str, Callable[[], object]]
_MOST_PREFIX = 200
"""Packages have room for 255 characters."""


class Software:
    """Its `Work` blocks, and raises OSError with a finished message. All else is quick."""

    def __init__(self, placements: "Placements", context: Context, is_locked: bool) -> None:
        """With `is_locked`, nothing is solved."""
        self.placements, self.context, self._is_locked = placements, context, is_locked
        self._root = context.layout.root
        self.tasks = Tasks()
        self.needs: dict[tuple[Options, bool], Environment | Packages] = {}
        """By options, and whether the job is a Python call."""
        self._work: dict[tuple[Options, bool], Work] = {}
        self._outcomes: dict[str, OSError | None] = {}

    @cached_property
    def lock(self) -> LockFile:
        return LockFile(self._root, use_spare=not self._is_locked)

    @cached_property
    def solutions(self) -> Solutions:
        return Solutions(self._root, self.lock, self.tasks)

    def need_of(self, spec: JobSpec) -> Environment | Packages | None:
        return self.needs.get((spec.options, bool(spec.call)))

    def read(self, specs: Iterable[JobSpec]) -> list[str]:
        """Read the files that jobs name. Returns the faults in them."""
        faults: dict[str, str] = {}
        for key, spec in _kinds(specs).items():
            options = spec.options
            if key not in self.needs and (options.conda or options.requirements):
                try:
                    if self.provisions_of(options) is not None:
                        self.needs[key] = self._need(*key)
                except InvalidInput as error:
                    faults = {fault: spec.fault(fault) for fault in error.faults} | faults
        return list(faults.values())

    def provisions_of(self, options: Options) -> "Provisions | None":
        """None for a job that has no provisions, or was refused them."""
        with contextlib.suppress(KeyError):
            return self.placements[options][0].provisioners[options].provisions
        return None

    def _need(self, options: Options, is_call: bool) -> Environment | Packages:
        destination, root, env = self.placements[options][0], self._root, dict(options.env)
        settings = ContainerSettings.within(destination.settings_for(options))
        travels = not destination.backend.abilities.shares_files
        image = (self.provisions_of(options) or {}).get("image", "")
        usual = "linux-64" if travels else this_platform("linux") if image else this_platform()
        platform = settings.platform or usual
        wanted = read_requirements(options.requirements, root)
        _warn_of(wanted.direct)
        if not options.conda:
            return Packages(options.requirements, wanted, self.lock, platform, image, env, root)
        recipe = read_recipe(options.conda, root)
        _warn_of(recipe.pip_for(platform).direct)
        if options.requirements:
            if recipe.is_solved:
                raise InvalidInput(f"{recipe.name} cannot have requirements; add them with pixi")
            names = (
                "..." if is_direct(item) and ":" in item else item for item in options.requirements
            )
            recipe.name += f"{VARIANT}pip {', '.join(names)}"
            recipe.pip.lines += wanted.lines
            recipe.pip.constraints += wanted.constraints
        if is_call:
            recipe.name, recipe.python = f"{recipe.name}{VARIANT}python {PYTHON}", PYTHON
        folder = store.folder_of(settings.environments, root)
        if len(os.fsencode(folder)) > _MOST_PREFIX or ":" in folder:
            raise InvalidInput(
                f"the folder {quoted(folder)} is too long for environments, or has a colon; "
                "choose another with the setting environments"
            )
        _ = self.lock  # A damaged one is among the faults.
        indexes = dict(indexes_in(env))
        return Environment(recipe, self.solutions, platform, folder, travels, indexes, root)

    def settle(self, specs: Iterable[JobSpec], may_block: bool) -> None:
        """Lock what these jobs need. If that may not block, each job waits for `to_lock`."""
        faults = []
        for key in _kinds(specs):
            if not (need := self.needs.get(key)):
                continue
            if not (self.context.read_only or self._is_locked):
                self.note_installed(need, key[0])
            if isinstance(need, Environment) and need.is_locked and not self.context.read_only:
                store.note_use(need.prefix)
            if need.is_locked or not may_block:
                continue
            try:
                if self._is_locked or not self.context.read_only:
                    for work in self._to_lock(need).values():
                        if not self._is_locked:
                            self.context.tell(f"solving {need.title} for {need.platform}")
                        work()
            except OSError as error:
                faults.append(str(error))
        if faults:
            raise InvalidInput(*dict.fromkeys(faults))

    def note_installed(self, need: Environment | Packages, options: Options) -> None:
        """The first lock of requirements is what earlier runs have installed."""
        given = self.provisions_of(options) or {}
        if isinstance(need, Packages) and not need.locked and "image" not in given:
            if (versions := need.installed_here(given["packages"])) is not None:
                need.record(versions)

    def to_lock(self, spec: JobSpec) -> Work:
        """What must be done before the job can be checked for reuse."""
        need = self.need_of(spec)
        return self._to_lock(need) if need and not need.is_locked else {}

    def _to_lock(self, need: Environment | Packages) -> Work:
        def solve() -> None:
            if self._is_locked:
                raise TaskFailed(not_locked(need.title, need.platform))
            if isinstance(need, Environment):
                self.solutions.solve(need.recipe, need.platform, need.indexes)

        name = f"solve:{need.name} {need.recipe.digest if isinstance(need, Environment) else ''}"
        is_due = self._is_locked or isinstance(need, Environment)
        return self._once(f"{name} {need.platform}", solve) if is_due else {}

    def _once(self, name: str, work: Callable[[], object]) -> Work:
        """A failure stands for the rest of the run."""

        def remembered() -> None:
            if name not in self._outcomes:
                try:
                    work()
                except (OSError, InvalidInput) as error:
                    is_finished = isinstance(error, TaskFailed | InvalidInput)
                    cause = str(error) if is_finished else explained(error)  # type: ignore[arg-type]
                    self._outcomes[name] = TaskFailed(cause)
                else:
                    self._outcomes[name] = None
            if failure := self._outcomes[name]:
                raise failure

        return {name: remembered}

    def to_build(self, spec: JobSpec) -> Work:
        """What must be done before the job can start, once it is locked."""
        if (key := (spec.options, bool(spec.call))) not in self._work:
            self._work[key] = self._building(self.needs.get(key)) | self._pulling(spec.options)
        work = self._work[key]
        return {n: w for n, w in work.items() if self._outcomes.get(n, True)} if work else work

    def _building(self, need: Environment | Packages | None) -> Work:
        if not isinstance(need, Environment):
            return {}
        if store.is_built(need.prefix, need.travels):
            return {}
        is_native = need.platform == this_platform()
        task = Build(
            *(self._root, need.recipe, need.platform, need.indexes),
            *(need.solution, need.prefix, is_native, need.travels),
        )
        doing = f"building {need.title}"
        return self._once(f"build:{need.prefix} {need.travels}", partial(self._run, task, doing))

    def _pulling(self, options: Options) -> Work:
        """A cluster's nodes may have no internet."""
        given = self.provisions_of(options) or {}
        if "engines" not in given or engines.is_file_image(given["image"]):
            return {}
        destination, image = self.placements[options][0], given["image"]
        platform = ContainerSettings.within(destination.settings_for(options)).platform
        if (
            destination.backend.abilities.is_here
            or not destination.backend.abilities.shares_files
            or given["engines"][0] != "apptainer"
            or platform not in ("", this_platform())
            or not engines.program_of("apptainer")
            or os.path.exists(engines.sif_of(given)[1])
        ):
            return {}

        def pull() -> None:
            try:
                self._run(Pull(image, given["images"]), f'fetching the image "{image}"')
            except TaskFailed as error:
                self._tell(f"warning: {error}; its jobs will try for themselves")

        return self._once(f"pull:{image} {given['images']}", pull)

    def _run(self, task: Build | Pull, doing: str) -> None:
        self._tell(doing)
        self.tasks.run(task, doing)

    def _tell(self, message: str) -> None:
        self.context.loop.post(partial(self.context.tell, message))

    def provide(self, attempt: "Attempt", spec: JobSpec) -> None:
        if need := self.need_of(spec):
            attempt["provisions"] = attempt.get("provisions", {}) | need.provisions()
            if isinstance(need, Environment) and need.is_locked:
                self._put_in_environment(attempt, need)

    def _put_in_environment(self, attempt: "Attempt", need: Environment) -> None:
        conda, variables = attempt["provisions"]["conda"], need.recipe.variables
        if not need.travels and need.platform != this_platform():
            conda["unfinished"] = True
        if call := attempt.get("call"):
            call["own_packages"] = True
            if "image" not in attempt["provisions"] and not self.context.read_only:
                call["python"], conda["library"] = f"{need.prefix}/bin/python", self._library
                # Calls share an interpreter only if their `env` is equal.
                variables = variables | {"CONDA_PREFIX": need.prefix}
        if variables:
            attempt["env"] = variables | attempt.get("env", {})

    @cached_property
    def _library(self) -> str:
        return link_library(f"{self.context.layout.workdir}/packages")

    def foreseen(self, specs: Sequence[JobSpec]) -> list[str]:
        """For a dry run: what would be solved and built for these jobs."""
        lines = []
        for spec in _kinds(specs).values():
            need = self.need_of(spec)
            if need and not need.is_locked:
                verb = "solve and build" if isinstance(need, Environment) else "install and lock"
                lines.append(f"would {verb} {need.title} for {need.platform}")
            elif isinstance(need, Environment) and not store.is_built(need.prefix, need.travels):
                size = counted(len(need.solution.listing), "package")
                lines.append(f"would build {need.title} for {need.platform}, of {size}")
            if self._pulling(spec.options):
                lines.append(
                    f'would fetch the image "{(self.provisions_of(spec.options) or {})["image"]}"'
                )
        return list(dict.fromkeys(lines))


def _kinds(specs: Iterable[JobSpec]) -> dict[tuple[Options, bool], JobSpec]:
    """One job for each need."""
    return {(spec.options, bool(spec.call)): spec for spec in specs}


def _warn_of(direct: list[str]) -> None:
    for line in direct:
        warn(
            f"the requirement {quoted(without_credentials(line))} is a path or a URL, so it is "
            "not locked, and a change in it reruns nothing"
        )
