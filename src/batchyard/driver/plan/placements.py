"""Gives each job its target and its final options, or the reason why it cannot run there."""

import contextlib
from collections.abc import Iterator

from msgspec import structs

from batchyard.core.errors import InvalidInput
from batchyard.core.options import Options
from batchyard.core.pool import Demand
from batchyard.core.spec import COPY, JobSpec
from batchyard.core.specs import Specs

from .destinations import Destination, Destinations
from .versions import Versions


class Placements(dict[Options, tuple[Destination, Demand]]):
    """For each distinct set of options: where such a job runs, and the room that it takes."""

    def __init__(self, destinations: Destinations, versions: Versions) -> None:
        self._destinations, self._versions = destinations, versions
        self._refusals: dict[Options, str] = {}
        self._defaulted: dict[Options, Options] = {}
        self._never_retried: set[Options] = set()
        self._has_warned = False
        self.bucket_workdirs: list[str] = []

    def place(self, specs: Specs) -> Specs:
        """Place `specs`, and return them with their targets' overrides and defaults applied."""
        return self._with_defaults(self._with_overrides(specs))

    def clashes(self, specs: Specs) -> Iterator[str]:
        """A fault for each variable whose name a secret or a mount has too."""
        for destination in self._destinations:
            for spec in specs if destination.provisioners else ():
                if provisioner := destination.provisioners.get(spec.options):
                    yield from provisioner.clashes(spec)

    def refusals(self, specs: Specs) -> Iterator[str]:
        """A fault for each job that its target cannot run."""
        for spec in specs if self._refusals else ():
            if spec.options in self._refusals and not spec.expand:
                yield spec.fault(self._refusals[spec.options])

    def warnings(self, specs: Specs) -> Iterator[str]:
        """Of the run's first job whose `retry_on` has no effect."""
        if self._never_retried and not self._has_warned:
            for name, kind in zip(specs.names, specs.kinds, strict=True):
                if kind.options in self._never_retried and not (kind.expand or kind.script is COPY):
                    self._has_warned = True
                    yield (
                        f'warning: job "{name}" has retry_on but no retries, so retry_on does '
                        "nothing; set retries too"
                    )
                    return

    def _with_overrides(self, specs: Specs) -> Specs:
        tuned: dict[str, Destination] = {}
        for on in {kind.options.on for kind in specs.kinds}:
            with contextlib.suppress(InvalidInput):  # `_place` reports it.
                if (destination := self._destinations.named(on)).overrides:
                    tuned[on] = destination

        def overridden(name: str, kind: JobSpec) -> Options:
            is_tuned = kind.options.on in tuned and not kind.expand
            return (
                tuned[kind.options.on].overridden(name, kind.options) if is_tuned else kind.options
            )

        return specs.with_options(overridden) if tuned else specs

    def _with_defaults(self, specs: Specs) -> Specs:
        defaulted, changes = self._defaulted, False
        for written in {kind.options for kind in specs.kinds}:
            if written not in defaulted:
                defaulted[written] = self._place(written)
            changes |= defaulted[written] != written
        if any(destination.backend.abilities.images for destination in self._destinations):
            return specs.with_options(lambda _, kind: self._with_copies_here(kind))
        if not changes:
            return specs
        return specs.with_options(lambda _, kind: defaulted[kind.options])

    def _with_copies_here(self, spec: JobSpec) -> Options:
        """Apply the defaults, but run a `save` locally: a copy is not worth a cloud machine."""
        options = spec.options
        if spec.script is COPY:
            options = structs.replace(options, on="local")
            if options not in self._defaulted:
                self._defaulted[options] = self._place(options)
        return self._defaulted[options]

    def _place(self, written: Options) -> Options:
        try:
            destination = self._destinations.named(written.on)
        except InvalidInput as error:
            if not written.on:
                raise
            self._refusals[written] = "; ".join(error.faults)
            return written
        options = written.over(destination.defaults)
        if options.retry_on and not options.steps and "retries" not in options.given:
            self._never_retried.add(options)
        cpu = options.cpu * options.all_ranks
        demand = Demand(cpu, options.memory_bytes, options.gpus, options.limit)
        destination.needs_gpus |= bool(options.gpus)
        self[options] = (destination, demand)
        try:
            settings = destination.settings_for(options)
            workdir = destination.bucket_workdir(options)
            if workdir and workdir not in self.bucket_workdirs:
                self.bucket_workdirs.append(workdir)
        except ValueError as error:
            self._refusals[options] = f"settings: {error}"
            return options
        try:
            self[options] = (destination, destination.grant(options, settings))
            tries = map(options.for_retry, range(options.steps + 1))
            refusals = (destination.backend.refusal(each, settings) for each in tries)
            refusal = next(filter(None, refusals), None) or destination.capacity.refusal(demand)
            refusal = refusal or self._versions.refusal(options, destination.backend.abilities)
        except ValueError as error:
            refusal = str(error)
        if refusal:
            self._refusals[options] = f'on target "{destination.target.name}", {refusal}'
        return options
