"""Times 200 short jobs on a private real Slurm: from its login node, and over a slow SSH link.

    python benchmarks/ssh.py [--rounds 3] [--delay 50]

It needs root, Slurm's daemons, OpenSSH's server and client, and batchyard's `dev` extra.
"""

import argparse
import os
import sys
from pathlib import Path

from harness import BATCHYARD, HERE, Entrant, plain_folder, race
from slurm import JOBS, is_right

MOST = 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delay", type=int, default=50, help="Milliseconds, for a round trip.")
    given = parser.parse_args()
    sys.path.append(str(HERE.parent / "tests"))
    from testbeds.ssh import Cluster

    command = [BATCHYARD, "map", 'echo "$index" > "$out"', "--output", "out=out/{index}"]
    command += ["--count", str(JOBS), "--on"]
    # One cluster serves both, so it sees our packages, as a driver on its login node needs.
    with Cluster(hides_packages=False) as cluster, plain_folder() as top:
        os.environ["SLURM_CONF"] = str(cluster.conf)
        cluster.relay.delay = given.delay / 1000

        def prepare(folder: Path) -> None:
            cluster.relay.cut()  # Each round pays for a login.
            (folder / "batchyard.toml").write_text(f"[targets.far]\n{cluster.target()}\n")

        entrants = [
            Entrant("from the login node", [*command, "slurm"], is_right),
            Entrant("over SSH", [*command, "far"], is_right, prepare),
        ]
        title = f"{JOBS} jobs on 2 nodes of 8 slots, with round trips of {given.delay} ms"
        ratio = race(title, entrants, given.rounds, peers=False, top=top)["over SSH"]
    if ratio > MOST:
        sys.exit(f"That is more than {MOST} times as long.")


if __name__ == "__main__":
    main()
