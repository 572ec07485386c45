"""Runs one element of an array whose folder is in a bucket. `protocol.arrays` describes that folder."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import tempfile
import threading
import time
from typing import TYPE_CHECKING

from .. import protocol
from ..base import files
from ..containers.sidecar_folder import SidecarFolder
from ..node_runner import NodeRunner, run_element
from ..process import script
from ..protocol import arrays
from . import EXIT_UNFIT, SCRATCH_SUFFIX
from .host import CloudHost

if TYPE_CHECKING:
    from ..base.workdir import Workdir
    from ..protocol.records import Attempt, Orders, Outcome


def _watch_for_cancel(array: Workdir, index: int, gap: float) -> None:
    while True:
        time.sleep(gap)
        with contextlib.suppress(OSError, ValueError):
            if index in json.loads(array.read(arrays.CANCELLED) or b"[]"):
                os.kill(os.getpid(), signal.SIGTERM)
                return


def _run(orders: Orders, index: int, folder: str, is_stager: bool) -> int:
    host = CloudHost(orders, folder)
    array = host.workdir(orders["array"])
    runner = NodeRunner(folder, {**orders, "file_wait": 0}, host)

    def run(attempt: Attempt) -> Outcome:
        if gap := orders.get("cancel_gap"):
            threading.Thread(
                target=_watch_for_cancel, args=(array, index, gap), daemon=True
            ).start()
        sidecar = SidecarFolder(f"{folder}/meeting").open(orders["start_wait"]) if is_stager else ""
        return host.finished(runner.run(host.localise(attempt, sidecar)))

    return run_element(array, index, run)


def main(orders: Orders, role: str) -> None:
    """`role` is "stager", beside the job's container, or "job", inside it."""
    index = int(os.environ.get(orders["index"]) or 0)
    number = 0 if orders.get("own_volume") else index
    folder = f"{orders['volume']}/{orders['array'].rpartition('/')[2]}-{number}"
    if role == "stager":
        os.umask(0)  # The job's user is its image's, whoever that may be.
        with contextlib.suppress(OSError):
            os.chmod(orders["volume"] + SCRATCH_SUFFIX, 0o1777)
    elif not os.access(orders["volume"], os.W_OK | os.X_OK):
        folder = tempfile.mkdtemp(prefix="batchyard-")
    try:
        os.makedirs(folder, exist_ok=True)
        code = _run(orders, index, os.path.realpath(folder), role == "stager")
    except (OSError, protocol.NewerFormat) as error:
        print(f"batchyard: {error}", file=sys.stderr, flush=True)
        code = EXIT_UNFIT
    # The machine may go on to other tasks.
    for ours in (folder, os.path.dirname(script.package_home())):
        with contextlib.suppress(OSError):
            files.remove(ours)
    os._exit(0 if orders.get("exit_zero") and code != EXIT_UNFIT else code)
