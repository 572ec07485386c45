"""What the jobs with the same options need: how it counts for reuse, and what attempts are told."""

import os
import sys
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from batchyard.backends.abilities import DEFAULT_IMAGE
from batchyard.core.fingerprint import Fingerprint, digest
from batchyard.core.provisions import is_requirements_file
from batchyard.environments import store
from batchyard.environments.lock_file import Entries, LockFile, PipEntry, Solution, changes
from batchyard.environments.recipes import Recipe
from batchyard.environments.requirements_file import Requirements
from batchyard.environments.solutions import Solutions
from batchyard.journal.rows import Record
from batchyard.readers.text import warn
from batchyard.runtime.setup import requirements

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Outcome, Provisions

PYTHON = "{}.{}".format(*sys.version_info)
Listing = tuple[str, dict[str, str]]
"""A digest and its packages, which the journal keeps to say later what has changed."""
Listings = Callable[[str], dict[str, str]]
"""Gives the packages behind a digest that an earlier run stored."""


class Environment:
    """A conda environment on one platform. Its fingerprint's part is "PLATFORM DIGEST"."""

    PART = "environment"

    def __init__(
        self,
        recipe: Recipe,
        solutions: Solutions,
        platform: str,
        folder: str,
        travels: bool,
        indexes: dict[str, str],
        root: str,
    ) -> None:
        self.recipe, self.name, self.platform = recipe, recipe.name, platform
        self.title = f'the environment "{recipe.name}"'
        self.travels, self.indexes = travels, indexes
        self._solutions, self._asked = solutions, recipe.digest
        self._folder, self._root = folder, root
        self._digests: dict[str, str] = {}

    @property
    def is_locked(self) -> bool:
        return self.platform in self.locked

    @property
    def locked(self) -> dict[str, Solution]:
        return self._solutions.locked(self.name, self._asked)

    @cached_property
    def solution(self) -> Solution:
        """Once it is locked."""
        return self.locked[self.platform]

    @cached_property
    def prefix(self) -> str:
        """Equal packages are built once, whichever project or recipe they come from."""
        project = self._root if self.solution.unlocked else ""
        return f"{self._folder}/{digest((self.platform, self.solution.digest, project))[:16]}"

    def _digest(self, platform: str) -> str:
        if platform not in self._digests:
            variables = sorted(self.recipe.variables.items())
            self._digests[platform] = digest((self.locked[platform].digest, variables))
        return self._digests[platform]

    @cached_property
    def _listing(self) -> Listing:
        return self._digest(self.platform), self.solution.listing

    def succeeded(self, outcome: "Outcome", record: Record) -> Listing | None:
        return self._listing

    def parts(self) -> Fingerprint:
        known = self._digest(self.platform) if self.is_locked else "unlocked"
        return {self.PART: f"{self.platform} {known}"}

    def changes(self, part: str | None, record: Record, listings: Listings) -> list[str]:
        """Why a result that had `part` is out of date. The lock of the platform that made it decides."""
        if part is None:
            return [f"{self.title} is new"]
        platform, was = part.split()
        if platform in self.locked and self._digest(platform) == was:
            return []
        if not (self.is_locked or platform in self.locked):
            return [f"{self.title} is not locked yet"]
        now = self.locked[platform if platform in self.locked else self.platform].listing
        return _described(listings(was), now) or [f"{self.title} changed"]

    def provisions(self) -> "Provisions":
        if not self.is_locked:  # In a dry run.
            return {}
        found: Provisions = {"conda": {"prefix": self.prefix, "platform": self.platform}}
        if self.travels:
            found["conda"]["archive"] = store.archive_of(self.prefix)
        return found


class Packages:
    """`requirements`, which are resolved where the job runs, and locked from what it reports.

    So the first lock changes no fingerprint: a job's record says what it had.
    """

    PART = "requirements"

    def __init__(
        self,
        items: tuple[str, ...],
        wanted: Requirements,
        lock: LockFile,
        platform: str,
        image: str,
        env: dict[str, str],
        root: str,
    ) -> None:
        self.name, self.wanted = ", ".join(items), wanted
        self.title = f'the requirements "{self.name}"'
        self._lock, self._env, self._lines = lock, env, wanted.within(root)
        self._is_list = not any(map(is_requirements_file, items))
        lines = sorted(line for line in wanted.lines if line[0] != "-" or line == "--pre")
        self._asked = digest((lines, wanted.constraints))[:16]
        # An image's name and an index's address hold hosts, so only a digest tells them apart.
        image = "" if image == DEFAULT_IMAGE else image
        self.platform = f"{platform} image" if image else f"{platform} python{PYTHON}"
        if image or requirements.indexes_in(env):
            self.platform += f" {digest((image, requirements.indexes_in(env)))[:8]}"

    @property
    def _entry(self) -> PipEntry:
        entry = self._lock.entries.requirements.get(self.name)
        is_current = entry and entry.asked == self._asked and not self.wanted.direct
        return entry if entry and is_current else PipEntry(self._asked, {})

    @property
    def locked(self) -> dict[str, dict[str, str]]:
        return self._entry.platforms

    @property
    def is_locked(self) -> bool:
        """Or cannot be."""
        return self.platform in self.locked or bool(self.wanted.direct) or not self.wanted.lines

    def parts(self) -> Fingerprint:
        update = self._entry.update
        return {} if self._is_list and not update else {self.PART: digest((self.wanted, update))}

    def changes(self, part: str | None, record: Record, listings: Listings) -> list[str]:
        platform, was = record.installed or (self.platform, "")
        differs = was and platform in self.locked and digest(self.locked[platform]) != was
        if not differs and part == self.parts().get(self.PART):
            return []
        now = self.locked.get(platform) or self.locked.get(self.platform, {})
        return _described(listings(was), now) or [f"{self.title} changed"]

    def provisions(self, is_fresh: bool = False) -> "Provisions":
        """With `is_fresh`, neither the lock nor what is installed has a say."""
        found: Provisions = {"requirements": self._lines}
        constraints = list(self.wanted.constraints)
        if is_fresh:
            constraints.append(f"# {os.urandom(8).hex()}")
        elif self.platform in self.locked:
            found["locked"] = self.locked[self.platform]
        elif self.locked:
            other = next(iter(self.locked.values()))
            # A local version, such as 2.1+cpu, belongs to one index.
            named = (name for name in self.wanted.names if name in other)
            constraints += [f"{name}=={other[name].partition('+')[0]}" for name in named]
        return found | {"constraints": constraints} if constraints else found

    def succeeded(self, outcome: "Outcome", record: Record) -> Listing | None:
        if (versions := outcome.get("installed")) is None:
            return None
        self.record(versions)
        record.installed = (self.platform, digest(versions))
        return record.installed[1], versions

    def installed_here(self, packages: str) -> dict[str, str] | None:
        """What earlier jobs without an image have installed under `packages`."""
        folder = requirements.folder_of(packages, requirements.THIS_PYTHON, self._lines, self._env)
        return requirements.versions_in(folder) if os.path.isdir(folder) else None

    def record(self, versions: dict[str, str]) -> None:
        """Lock what a job has had, unless something else is locked."""

        def add(entries: Entries) -> None:
            entry = entries.requirements.get(self.name)
            if not (entry and entry.asked == self._asked):
                entry = entries.requirements[self.name] = PipEntry(self._asked, {})
            entry.platforms = dict(sorted(({self.platform: versions} | entry.platforms).items()))

        if not self.is_locked and (fault := self._lock.change(add)):
            warn(f"{fault}; the versions hold only in this copy of the project")

    def replace(self, versions: dict[str, str]) -> list[str]:
        """Lock newer versions. Other platforms follow when they are next used."""
        before = self.locked.get(self.platform, next(iter(self.locked.values())))
        if versions == before:
            return []
        entry = PipEntry(self._asked, {self.platform: versions}, digest(versions)[:16])
        self._lock.change(lambda entries: entries.requirements.update({self.name: entry}))
        return [f"{self.name}: {change}" for change in changes(before, versions)]


def _described(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return changes(old, new) if old and new else []
