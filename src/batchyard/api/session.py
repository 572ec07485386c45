"""What `batchyard run` tells the `run()` calls of a script, and what it learns from them."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from batchyard.journal.layout import Layout

if TYPE_CHECKING:
    from contextlib import ExitStack

    from batchyard.backends.base import Request
    from batchyard.driver.software.software import Software
    from batchyard.readers.settings import Setting

    from .run import Run


class Session(Struct):
    """Its settings are defaults for `Batch.run`."""

    on: str | None = None
    settings: Sequence[str] = ()
    """The `KEY=VALUE` of each `--set`, for the run's own target."""
    fallbacks: Mapping[str, Mapping[str, "Setting"]] = {}
    """By back end, settings that count where nothing else gives them."""
    parallel: int | None = None
    workers: int | None = None
    dry_run: bool = False
    requests: "list[Request] | None" = None
    """A list collects what dry runs would send to providers."""
    fail_fast: int = False
    force: Sequence[str] = ()
    only: Sequence[str] = ()
    accept: Sequence[str] = ()
    quiet: bool = False
    locked: bool = False
    to_lock: "list[Software] | None" = None
    """A list collects the software that dry runs need, for `batchyard lock`."""
    runs: "list[Run] | None" = None
    """A list collects every run, failed ones too."""
    on_start: Callable[[Layout], None] | None = None
    """Called when a run has accepted its jobs."""
    on_exit: "ExitStack | None" = None
    """Ends the started runs that the script leaves without waiting for them."""


current = Session()


def with_choices(given: Mapping[str, object]) -> Session:
    """The current session, with the arguments that `run()` or `start()` was given."""
    changes = {name: value for name, value in given.items() if value is not None}
    for name, value in changes.items():
        if isinstance(value, str) and getattr(Session(), name) == ():
            changes[name] = [value]
    changes["dry_run"] = bool(changes.get("dry_run") or current.dry_run)
    return structs.replace(current, **changes)
