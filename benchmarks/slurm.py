"""Times 200 short jobs on a private real Slurm: by hand, with batchyard and with Snakemake.

    python benchmarks/slurm.py [--rounds 5] [--no-peers]

It needs Slurm's daemons, slurmdbd and MariaDB, and batchyard's `dev` extra.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from harness import BATCHYARD, HERE, Entrant, peer_program, plain_folder, race

JOBS = 200
WATCHED = f"""
sbatch --array=0-{JOBS - 1} --wrap "$0"
while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
"""
SNAKEFILE = f"""
rule all:
    input: expand("out/{{n}}", n=range({JOBS}))
rule one:
    output: "out/{{n}}"
    resources: mem_mb=100, runtime=5, slurm_partition="main"
    shell: "sleep {{SECONDS}}; echo {{wildcards.n}} > {{output}}"
"""


def is_right(folder: Path, printed: str) -> bool:
    return all((folder / f"out/{n}").read_text() == f"{n}\n" for n in range(JOBS))


def entrants(seconds: int) -> list[Entrant]:
    by_hand = f"sleep {seconds}; mkdir -p out; echo $SLURM_ARRAY_TASK_ID > out/$SLURM_ARRAY_TASK_ID"
    ours = ["map", f'sleep {seconds}; echo "$index" > "$out"', "--output", "out=out/{index}"]
    snakefile = SNAKEFILE.replace("{SECONDS}", str(seconds))
    return [
        Entrant(
            "sbatch --array --wait",
            ["sbatch", "--wait", f"--array=0-{JOBS - 1}", "--wrap", by_hand],
            is_right,
        ),
        # `--wait` looks after 2, 10, 42, 74... seconds, which would flatter everything else.
        Entrant("sbatch --array, watched", ["sh", "-ec", WATCHED, by_hand], is_right),
        Entrant("batchyard", [BATCHYARD, *ours, "--count", JOBS, "--on", "slurm"], is_right),
        Entrant(
            "Snakemake's Slurm plugin",
            [peer_program("snakemake", "snakemake"), "--executor", "slurm", "--jobs", JOBS],
            is_right,
            prepare=lambda folder: (folder / "Snakefile").write_text(snakefile),
            is_peer=True,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=0, help="How long each job sleeps.")
    parser.add_argument("--no-peers", action="store_true")
    given = parser.parse_args()
    sys.path.append(str(HERE.parent / "tests"))
    from testbeds.slurm import Slurm

    # Snakemake's plugin asks sacct.
    with Slurm(accounting=True) as slurm:
        os.environ["SLURM_CONF"] = str(slurm.conf)
        # The plugin drops SLURM_CONF, without which srun would look for another cluster.
        srun = slurm.folder / "bin/srun"
        srun.parent.mkdir()
        srun.write_text(f'#!/bin/sh\nSLURM_CONF={slurm.conf} exec {shutil.which("srun")} "$@"\n')
        srun.chmod(0o755)
        os.environ["PATH"] = f"{srun.parent}:{os.environ['PATH']}"
        title = f"{JOBS} jobs of {given.seconds} s on 2 nodes of 8 slots"
        with plain_folder() as top:
            race(title, entrants(given.seconds), given.rounds, not given.no_peers, top)


if __name__ == "__main__":
    main()
