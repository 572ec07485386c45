"""The entry point of an array's element, on a machine that sees the workdir.

Queued sbatch scripts import it by this name, so it stays here.
"""

from __future__ import annotations

import json
import os
import sys
from functools import partial

from . import protocol
from .base.errors import FailAttempt
from .base.shared_folder import wait_for
from .base.workdir import FolderWorkdir
from .node_runner import NodeRunner, run_element
from .protocol import NewerFormat, arrays

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .protocol.records import Attempt, Outcome


def _run(work: str, orders: dict[str, Any], attempt: Attempt) -> Outcome:
    """The orders have a `prefix` if the driver is elsewhere, and has shipped the attempt."""
    if "prefix" not in orders:
        return NodeRunner(work, orders).run(attempt)
    from .cluster.host import ClusterHost

    host = ClusterHost(orders["prefix"], orders["file_wait"])
    runner = NodeRunner(work, orders, host)
    try:
        attempt = host.prepare(attempt)
    except FailAttempt as failure:
        return protocol.outcome(attempt["key"], failure.status, failure.message)
    except OSError as error:
        return protocol.outcome(attempt["key"], "setup", str(error))
    host.conclude(attempt, outcome := runner.run(attempt))
    return outcome


def main() -> None:
    """The arguments are the array's folder, the index, and the orders as JSON."""
    folder, index, orders = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
    if leader := os.environ.get("SLURMD_NODENAME"):
        # Such as "2(x3),1". SLURM_NTASKS is not set for every way of asking for tasks.
        runs = os.environ.get("SLURM_TASKS_PER_NODE", "1").replace(")", "").split(",")
        counts = [(int(n), int(times or 1)) for n, _, times in (r.partition("(x") for r in runs)]
        ranks = int(os.environ.get("SLURM_NTASKS") or sum(n * times for n, times in counts))
        orders["allocation"] = (sum(times for _, times in counts), ranks, leader)
    if missing := wait_for([f"{folder}/{arrays.attempts_name(index)}"], orders["file_wait"]):
        sys.exit(f'"{missing}" cannot be seen; it must be on a shared file system')
    try:
        run = partial(_run, f"{folder}/work-{index}", orders)
        code = run_element(FolderWorkdir(folder), index, run)
    except NewerFormat as error:
        sys.exit(str(error))
    os._exit(code)
