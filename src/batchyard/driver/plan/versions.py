"""Compares the packages that jobs imported with those that are installed beside the driver."""

import sys
from collections.abc import Iterator, Mapping
from functools import cached_property

from batchyard.backends.abilities import Abilities
from batchyard.core.errors import nearest
from batchyard.core.options import Options
from batchyard.runtime.python import packages


def has_own_packages(options: Options, abilities: Abilities) -> bool:
    """Whether such a job gets its packages from elsewhere than the driver does."""
    return bool(options.image or options.conda or options.requirements) or not (
        abilities.shares_files
    )


class Versions:
    """The installed packages' versions, read once for each run: a notebook may install more."""

    @cached_property
    def _installed(self) -> dict[str, str]:
        return packages.installed(sys.path)

    def refusal(self, options: Options, abilities: Abilities) -> str | None:
        """Why `track` cannot be honoured for such a job."""
        if options.track and has_own_packages(options, abilities):
            return (
                "track counts the versions that are installed here, and the job has packages of "
                'its own; pin a version in requirements, as in "numpy==2.1.0", and give it track=[]'
            )
        for name in options.track:
            if packages.canonical(name) not in self._installed:
                from importlib.metadata import packages_distributions

                owner = packages_distributions().get(name, [name])[0]
                hint = nearest(owner, self._installed)
                return f'track: no package "{name}" is installed in {sys.prefix}{hint}'
        return None

    def tracked(self, options: Options) -> dict[str, str]:
        """The parts that `track` adds to a fingerprint."""
        names = map(packages.canonical, options.track)
        return {f'package "{name}"': self._installed[name] for name in names}

    def changes(self, imported: Mapping[str, str]) -> list[str]:
        """How the versions that a job once imported differ from those installed now."""
        return [
            f"{name} was {old} and is now {self._installed.get(name, 'not installed')}"
            for name, old in sorted(imported.items())
            if self._installed.get(name) != old
        ]

    def surprises(self, options: Options, imported: Mapping[str, str]) -> Iterator[str]:
        """A warning for each tracked package of which a job has imported another version."""
        for name in map(packages.canonical, options.track):
            if imported.get(name, ours := self._installed[name]) != ours:
                yield (
                    f"it imported {name} {imported[name]}, but track counts the {ours} that is "
                    "installed here, so a change where it runs will not rerun it"
                )
