"""`batchyard lock`: locks or updates what a dry run has found its jobs to need, and runs none."""

import contextlib
from collections.abc import Callable, Sequence

from msgspec import structs

from batchyard.backends.base import Context, Submission
from batchyard.backends.lone import cause_of, run_alone
from batchyard.core.errors import BatchyardError, InvalidInput, nearest
from batchyard.core.options import Options
from batchyard.core.spec import JobSpec
from batchyard.environments.lock_file import NAME
from batchyard.environments.solutions import VARIANT
from batchyard.environments.tasks import TaskFailed
from batchyard.runtime.base.loop import Loop
from batchyard.runtime.protocol.records import Attempt

from .needs import Environment, Packages
from .software import Software

_PATIENCE = 3600.0


def _names_of(need: Environment | Packages) -> set[str]:
    name = need.name.split(VARIANT)[0]
    return {need.name, name, *name.split("#")}


def _packages_of(need: Environment | Packages) -> set[str]:
    if isinstance(need, Packages):
        return {name for versions in need.locked.values() for name in versions}
    return {name for each in need.locked.values() for name in (*each.versions, *each.pip)}


def _resolved(
    software: Software, options: Options, need: Packages, is_fresh: bool
) -> dict[str, str]:
    """An empty script gets them as their jobs would: with their image, variables and mounts."""
    destination, demand = software.placements[options]

    def submission(attempt: Attempt) -> Submission:
        attempt["cwd"], attempt["env"] = software.context.layout.root, dict(options.env)
        destination.provisioners[options].provide(attempt, JobSpec("lock", "lock", options))
        attempt.pop("cwd", None)
        attempt["provisions"] = attempt["provisions"] | need.provisions(is_fresh)
        attempt["cpu"] = demand.cpu
        return Submission(attempt, destination.settings_for(options), options)

    backend = destination.backend
    with contextlib.closing(Loop()) as loop:
        context: Context = structs.replace(software.context, loop=loop)
        outcome = run_alone(
            lambda own: type(backend)(backend.settings, own), context, submission, _PATIENCE
        )
    if isinstance(outcome, str) or "installed" not in outcome:
        cause = outcome if isinstance(outcome, str) else cause_of(outcome)
        raise InvalidInput(f"cannot lock {need.title}: {cause}")
    return outcome["installed"]


def lock_all(runs: Sequence[Software], update: str | None, say: Callable[[str], None]) -> None:
    """`update` names an environment or a package, or is "" for all."""
    needs = [(each, key[0], need) for each in runs for key, need in each.needs.items()]
    known = {name for _, _, need in needs for name in _names_of(need) | _packages_of(need)}
    if update and update not in known:
        raise InvalidInput(
            f'{NAME} has no environment or package "{update}"{nearest(update, known)}'
        )
    updated: set[tuple[type, str]] = set()
    for software, options, need in needs:
        software.lock.reload()
        software.lock.take_in_spare()
        software.note_installed(need, options)
        is_whole = update == "" or update in _names_of(need)
        is_due = bool(need.locked) and (is_whole or update in _packages_of(need))
        is_due = is_due and (type(need), need.name) not in updated
        if not is_due and need.is_locked and not software.lock.fault:
            continue
        updated.add((type(need), need.name))
        say(f"solving {need.title} for {need.platform}")
        news = []
        try:
            if isinstance(need, Packages):
                versions = _resolved(software, options, need, is_due)
                news = need.replace(versions) if is_due else []
                need.record(versions)
            elif is_due:
                package = "" if is_whole else str(update)
                news = software.solutions.update(
                    need.recipe, [need.platform], need.indexes, package
                )
            else:
                software.solutions.solve(need.recipe, need.platform, need.indexes)
        except TaskFailed as error:
            raise InvalidInput(str(error)) from None
        if fault := software.lock.fault:
            raise BatchyardError(fault)
        for line in news:
            say(f"  {line}")
    done = f"{NAME} is {'now ' * bool(updated)}up to date"
    say(done if needs else "no job has conda or requirements; nothing to lock")
