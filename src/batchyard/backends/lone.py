"""Runs one empty script at a back end, outside any batch, by the same path as any other job."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

from msgspec import structs

from batchyard.core.units import format_duration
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
) -> Outcome | str:
    """Its outcome, or why there is none. It works in a folder of `.batchyard/`, and removes that."""
    make_state_folder(context.layout.state)
    folder = tempfile.mkdtemp(prefix="doctor-", dir=context.layout.state)
    layout = Layout(context.layout.root, "probe", state=folder)
    notes: list[str] = []
    is_queued = False
    token = os.urandom(4).hex()
    own = {"layout": layout, "token": token, "durable": False, "read_only": False}
    backend = make(structs.replace(context, tell=notes.append, **own))
    key = protocol.key_of(token, 1)
    attempt = protocol.attempt(key, "probe", layout.attempt(key), 1000)
    attempt["script"] = "true"

    def wait(seconds: float) -> Outcome | None:
        nonlocal is_queued
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            context.loop.turn(0.05)
            report: Any
            for report in backend.poll():
                if "status" in report:
                    return report  # type: ignore[no-any-return]
                is_queued = "reason" in report
                notes.append(report.get("reason", "it is running"))
        return None

    outcome = None
    try:
        backend.submit([submission(attempt)])
        try:
            outcome = wait(patience)
        finally:
            cause = f": {notes[-1]}" if notes else ""
            was_queued = is_queued
            if not outcome:
                backend.cancel([key])
                wait(_PATIENCE_TO_CANCEL)
    finally:
        backend.close([])
        with contextlib.suppress(OSError):
            files.remove(folder)
    if not outcome and was_queued:
        message = f"it was still queued after {format_duration(patience)}{cause}"
        return protocol.outcome(key, "unstarted", message)
    return outcome or f"a probe job did not end within {format_duration(patience)}{cause}"


def cause_of(outcome: Outcome) -> str:
    words = outcome.get("stderr", "").strip().rpartition("\n")[2]
    cause = outcome.get("message") or f"exit code {outcome.get('exit_code')}"
    return f"{cause}{words and ': ' + words}"
