"""Runs one small job at a provider, for `doctor`, by the same path as any other."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

from msgspec import structs

from batchyard.backends.base import Backend, Context, Submission
from batchyard.core.options import Options
from batchyard.core.units import format_duration
from batchyard.journal.layout import Layout, make_state_folder
from batchyard.runtime import protocol
from batchyard.runtime.base import files
from batchyard.runtime.protocol import key_of

_PATIENCE_TO_CANCEL = 30.0


def probe(
    make: Callable[[Context], Backend], context: Context, patience: float
) -> list[tuple[bool, str]]:
    """Run the job, in a temporary folder in `.batchyard/`, and return the findings."""
    make_state_folder(context.layout.state)
    folder = tempfile.mkdtemp(prefix="doctor-", dir=context.layout.state)
    layout = Layout(context.layout.root, "probe", state=folder)
    notes: list[str] = []
    backend = make(
        structs.replace(context, layout=layout, durable=False, read_only=False, tell=notes.append)
    )
    key = key_of(os.urandom(4).hex(), 1)
    attempt = protocol.attempt(key, "probe", layout.attempt(key), 1000)
    attempt["script"] = "true"
    # A worker runs in its jobs' image, which must therefore have Python.
    if backend.settings.workers and (image := getattr(backend.settings, "image", "")):
        attempt["provisions"] = {"image": image}

    def wait(seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            context.loop.turn(0.05)
            report: Any
            for report in backend.poll():
                if "status" in report:
                    return report
                notes.append(report.get("reason", "it is running"))
        return None

    began = time.monotonic()
    try:
        backend.submit([Submission(attempt, backend.settings, Options(time=patience))])
        if not (outcome := wait(patience)):
            cause = f": {notes[-1]}" if notes else ""
            backend.cancel([key])
            wait(_PATIENCE_TO_CANCEL)
            return [(False, f"a probe job did not end within {format_duration(patience)}{cause}")]
    finally:
        backend.close([])
        with contextlib.suppress(OSError):
            files.remove(folder)
    if outcome["status"] != "ok":
        words = outcome.get("stderr", "").strip().rpartition("\n")[2]
        cause = outcome.get("message") or f"exit code {outcome.get('exit_code')}"
        return [(False, f"a probe job failed: {cause}{words and ': ' + words}")]
    place = getattr(backend.settings, "workdir", "") or context.layout.state
    return [
        (True, f"a probe job ran, and was back after {format_duration(time.monotonic() - began)}"),
        (True, f'its machine could read and write the workdir in "{place}"'),
    ]
