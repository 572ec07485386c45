"""The entry point of an array's element, on a machine that sees the workdir.

Queued sbatch scripts import it by this name, so it stays here.
"""

from __future__ import annotations

import json
import os
import sys

from .base import files
from .base.shared_folder import claim, wait_for
from .node_runner import NodeRunner
from .protocol import NewerFormat, arrays
from .protocol.pools import Dismissed


def main() -> None:
    """The arguments are the array's folder, the index, and the orders as JSON."""
    folder, index, orders = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
    wait_for([path := f"{folder}/{arrays.attempts_name(index)}"], orders["file_wait"])
    try:
        with open(path, "rb") as file:
            attempt = arrays.attempt_in(file.read(), index, path)
    except NewerFormat as error:
        sys.exit(str(error))
    if not claim(f"{folder}/{arrays.claim_name(index)}"):
        os._exit(arrays.EXIT_CLAIMED)
    try:
        outcome = NodeRunner(f"{folder}/work-{index}", orders).run(attempt)
    except Dismissed:
        os._exit(0)
    files.write_whole(f"{folder}/{arrays.outcome_name(index)}", json.dumps(outcome).encode())
    os._exit(0 if outcome["status"] == "ok" else arrays.EXIT_RECORDED)
