"""Runs a scheduler's command to its end, beside the driver or on a login node."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence

TIMEOUT = 300.0


def run(
    command: Sequence[str], stdin: str, stop_at: bytes, variables: Mapping[str, str]
) -> tuple[int, str, str]:
    """The exit code, stdout and stderr. It is ended when its stderr has `stop_at`.

    Raises TimeoutError, or another OSError if it cannot start.
    """
    with tempfile.TemporaryFile() as script:
        script.write(os.fsencode(stdin))
        script.seek(0)
        process = subprocess.Popen(
            command,
            stdin=script,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=variables,
            # Ctrl-C is for the driver, which needs the answer to cancel what was submitted.
            start_new_session=True,
        )
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            stdout, stderr = process.communicate(timeout=0.2)
            return process.returncode, os.fsdecode(stdout), stderr.decode(errors="replace")
        except subprocess.TimeoutExpired as running:
            is_stopped = bool(stop_at) and stop_at in (running.stderr or b"")
            if is_stopped or time.monotonic() > deadline:
                with process:
                    os.killpg(process.pid, 9)
                if is_stopped:
                    return 1, "", (running.stderr or b"").decode(errors="replace")
                raise TimeoutError(f"{command[0]} was silent for {TIMEOUT:g}s") from None
