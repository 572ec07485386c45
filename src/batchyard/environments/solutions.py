"""Answers what an environment holds from the lock file, and has it solved where that is silent."""

import threading

import msgspec

from batchyard.readers.text import warn

from .lock_file import NAME, CondaEntry, Entries, LockFile, Solution, changes
from .recipes import Recipe
from .tasks import Solve, Tasks

VARIANT = " + "
"""Stands between an environment's name and what some of its jobs add to it."""


class Solutions:
    def __init__(self, root: str, lock: LockFile, tasks: Tasks) -> None:
        self._root, self._lock, self._tasks = root, lock, tasks
        self._solving = threading.Lock()

    def locked(self, name: str, asked: str) -> dict[str, Solution]:
        """By platform. Empty if the lock has nothing for the recipe as it is now."""
        entry = self._lock.entries.conda.get(name)
        return entry.platforms if entry and entry.asked == asked else {}

    def solve(self, recipe: Recipe, platform: str, indexes: dict[str, str]) -> None:
        """Lock it for `platform`, and change as little as can be. It blocks."""
        with self._solving:
            if platform in (known := self.locked(recipe.name, recipe.digest)):
                return
            task, entries = Solve(self._root, recipe, [platform], indexes), self._lock.entries.conda
            if known:
                task.matched = next(iter(known.values()))
            elif outdated := entries.get(recipe.name):
                task.platforms += sorted(outdated.platforms.keys() - {platform})
            # Scripts and Python jobs that name one environment get the same tools, if they can.
            relatives = [n for n in entries if n.split(VARIANT)[0] == recipe.name.split(VARIANT)[0]]
            for name in sorted(relatives, key=recipe.name.__eq__):
                task.preferred |= entries[name].platforms
            solved = self._run(task)

            def add(now: Entries) -> None:
                # What another run has locked meanwhile stands, as its jobs may have used it.
                entry = now.conda.get(recipe.name)
                theirs = entry.platforms if entry and entry.asked == recipe.digest else {}
                now.conda[recipe.name] = _entry(recipe, solved | known | theirs)

            if fault := self._lock.change(add):
                warn(f"{fault}; the versions hold only in this copy of the project")

    def update(
        self, recipe: Recipe, platforms: list[str], indexes: dict[str, str], package: str
    ) -> list[str]:
        """Solve all of its platforms anew, or only free one `package`. Returns what has changed."""
        entry = self._lock.entries.conda.get(recipe.name)
        old = entry.platforms if entry else {}
        task = Solve(self._root, recipe, list(dict.fromkeys([*platforms, *old])), indexes)
        if package:
            task.preferred, task.freed = old, package
        solved = self._run(task)
        self._lock.change(lambda now: now.conda.update({recipe.name: _entry(recipe, solved)}))
        return [
            f"{recipe.name} on {platform}: {change}"
            for platform, before in old.items()
            for change in changes(before.listing, solved[platform].listing)
        ]

    def _run(self, task: Solve) -> dict[str, Solution]:
        solved = self._tasks.run(task, f'solving the environment "{task.recipe.name}"')
        return msgspec.convert(solved, dict[str, Solution])


def _entry(recipe: Recipe, platforms: dict[str, Solution]) -> CondaEntry:
    return CondaEntry(recipe.digest, dict(sorted(platforms.items())))


def not_locked(what: str, platform: str) -> str:
    return f"{NAME} lacks {what} for {platform}, and --locked forbids solving; run `batchyard lock`"
