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
from functools import partial
from typing import TYPE_CHECKING

from .. import protocol
from ..base import files
from ..containers.sidecar_folder import SidecarFolder
from ..node_runner import NodeRunner
from ..process import script
from ..protocol import arrays
from ..protocol.pools import Dismissed
from . import CANCELLED, EXIT_UNFIT
from .pool_access import BucketAccess
from .site import Site

if TYPE_CHECKING:
    from ..protocol.records import Orders


def _watch_for_cancel(site: Site, url: str, index: int, gap: float) -> None:
    while True:
        time.sleep(gap)
        with contextlib.suppress(OSError, ValueError):
            if index in json.loads(site.objects.read(url) or b"[]"):
                os.kill(os.getpid(), signal.SIGTERM)
                return


def _run(orders: Orders, index: int, folder: str, is_stager: bool) -> int:
    array, site = orders["array"], Site(orders, folder)
    runner = NodeRunner(folder, {**orders, "file_wait": 0})
    name = f"{array}/{arrays.attempts_name(index)}"
    # An array's folder is removed when none of its attempts can matter any more.
    if (lines := site.objects.read(name)) is None:
        return arrays.EXIT_CLAIMED
    attempt = arrays.attempt_in(lines, index, name)
    if not site.objects.claim(f"{array}/{arrays.claim_name(index)}"):
        return arrays.EXIT_CLAIMED
    if gap := orders.get("cancel_gap"):
        watched = (site, f"{array}/{CANCELLED}", index, gap)
        threading.Thread(target=_watch_for_cancel, args=watched, daemon=True).start()
    sidecar = SidecarFolder(f"{folder}/meeting").open(orders["start_wait"]) if is_stager else ""
    outcome = site.finished(
        runner.run(site.localise(attempt, sidecar), partial(BucketAccess, site))
    )
    site.objects.write(f"{array}/{arrays.outcome_name(index)}", json.dumps(outcome).encode())
    return 0 if outcome["status"] == "ok" else arrays.EXIT_RECORDED


def main(orders: Orders, role: str) -> None:
    """`role` is "stager", beside the job's container, or "job", inside it."""
    index = int(os.environ.get(orders["index"]) or 0)
    folder = f"{orders['volume']}/{orders['array'].rpartition('/')[2]}-{index}"
    if role == "stager":
        os.umask(0)  # The job's user is its image's, whoever that may be.
    elif not os.access(orders["volume"], os.W_OK | os.X_OK):
        folder = tempfile.mkdtemp(prefix="batchyard-")
    try:
        os.makedirs(folder, exist_ok=True)
        code = _run(orders, index, os.path.realpath(folder), role == "stager")
    except Dismissed:
        code = 0
    except (OSError, protocol.NewerFormat) as error:
        print(f"batchyard: {error}", file=sys.stderr, flush=True)
        code = EXIT_UNFIT
    # The machine may go on to other tasks.
    for ours in (folder, os.path.dirname(script.package_home())):
        with contextlib.suppress(OSError):
            files.remove(ours)
    os._exit(0 if orders.get("exit_zero") and code != EXIT_UNFIT else code)
