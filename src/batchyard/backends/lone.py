"""Runs empty scripts at a back end, outside any batch, by the same path as any other job."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

from msgspec import structs

from batchyard.core.units import format_duration
from batchyard.journal import workdir
from batchyard.journal.layout import Layout, make_state_folder
from batchyard.runtime import protocol
from batchyard.runtime.base import files
from batchyard.runtime.protocol.records import Attempt, Outcome

from .base import Backend, Context, Submission

_PATIENCE_TO_CANCEL = 30.0


def run_alone(
    make: Callable[[Context], Backend],
    context: Context,
    submission: Callable[[Attempt], Submission],
    patience: float,
    count: int = 1,
) -> Outcome | str:
    """The first outcome that is a failure, or else the last; or why there is none.

    It works in a folder of `.batchyard/`, and removes that.
    """
    make_state_folder(context.layout.state)
    folder = tempfile.mkdtemp(prefix="doctor-", dir=context.layout.state)
    layout = Layout(context.layout.root, "probe", state=folder)
    notes: list[str] = []
    is_queued: dict[str, bool] = {}
    token = os.urandom(4).hex()
    own = {"layout": layout, "token": token, "durable": False, "read_only": False}
    backend = make(structs.replace(context, tell=notes.append, **own))
    keys = [protocol.key_of(token, number + 1) for number in range(count)]
    attempts = [protocol.attempt(key, "probe", layout.attempt(key), 1000) for key in keys]
    for attempt in attempts:
        attempt["script"] = "true"

    def wait(seconds: float) -> Outcome | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            context.loop.turn(0.05)
            reports: Any = backend.poll()
            for report in (report for report in reports if "status" not in report):
                is_queued[report["key"]] = "reason" in report
                notes.append(report.get("reason", "it is running"))
            ended: list[Outcome] = [report for report in reports if "status" in report]
            for report in ended:
                keys.remove(report["key"])
            if failed := [report for report in ended if report["status"] != "ok"]:
                return failed[0]
            if not keys:
                return ended[-1]
        return None

    try:
        if parent := backend.workdir_parent():
            workdir.make(layout)
            workdir.move(layout, parent)
        backend.submit(list(map(submission, attempts)))
        try:
            outcome = wait(patience)
        finally:
            cause = f": {notes[-1]}" if notes else ""
            was_queued = bool(is_queued) and all(is_queued.values())
            backend.cancel(list(keys))
            while keys and wait(_PATIENCE_TO_CANCEL):
                pass
    finally:
        backend.close([])
        with contextlib.suppress(OSError):
            workdir.remove(layout)
            files.remove(folder)
    if not outcome and was_queued:
        message = f"it was still queued after {format_duration(patience)}{cause}"
        return protocol.outcome(attempts[0]["key"], "unstarted", message)
    return outcome or f"a probe job did not end within {format_duration(patience)}{cause}"


def cause_of(outcome: Outcome) -> str:
    words = outcome.get("stderr", "").strip().rpartition("\n")[2]
    cause = outcome.get("message") or f"exit code {outcome.get('exit_code')}"
    return f"{cause}{words and ': ' + words}"
