"""Times 5,000 short jobs on a private real Slurm: in four workers, in HyperQueue, and as an array.

    python benchmarks/workers.py [--rounds 5] [--jobs 5000] [--no-array]

It needs Slurm's daemons and batchyard's `dev` extra, and `make peers` for HyperQueue. The array
takes minutes, and is run once.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

from harness import BATCHYARD, HERE, Entrant, peer_program, plain_folder, race

WORKERS, CORES = 4, 4
OURS, HYPERQUEUE, ARRAY = f"batchyard --workers {WORKERS}", "HyperQueue", "sbatch --array, watched"
WATCHED = """
mkdir out
sbatch --array=0-$(($0 - 1)) --output=/dev/null \
    --wrap 'echo $SLURM_ARRAY_TASK_ID $SLURM_JOB_ID > out/$SLURM_ARRAY_TASK_ID'
while [ -n "$(squeue --noheader)" ]; do sleep 1; done
"""
# Its package has no `hq` command, so the server and the workers share one process and allocation.
IN_HYPERQUEUE = f"""
import os, sys
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

os.mkdir("out")
with LocalCluster() as cluster:
    for _ in range({WORKERS}):
        cluster.start_worker(WorkerConfig(cores={CORES}))
    job = Job()
    for n in range(int(sys.argv[1])):
        job.program(["bash", "-c", f"echo {{n}} $SLURM_JOB_ID > out/{{n}}"], stdout=None, stderr=None)
    client = cluster.client()
    client.wait_for_jobs([client.submit(job)])
"""


def is_right(jobs: int, allocations: list[int], folder: Path, printed: str) -> bool:
    lines = [(folder / f"out/{n}").read_text().split() for n in range(jobs)]
    allocations.append(len({id for _, id in lines}))
    return [int(n) for n, _ in lines] == list(range(jobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--no-array", action="store_true")
    given = parser.parse_args()
    sys.path.append(str(HERE.parent / "tests"))
    from testbeds.slurm import Slurm, wait_for

    jobs, python, allocations = given.jobs, peer_program("hyperqueue"), []
    ours = ["map", 'echo "$index" "$SLURM_JOB_ID" > "$out"', "--output", "out=out/{index}"]
    ours += ["--count", jobs, "--on", "slurm", "--workers", WORKERS, "--set", f"worker_cpu={CORES}"]
    check = partial(is_right, jobs, [])
    entrants = [
        Entrant(OURS, [BATCHYARD, *ours], partial(is_right, jobs, allocations)),
        Entrant(HYPERQUEUE, ["srun", python, "-c", IN_HYPERQUEUE, jobs], check, needs=str(python)),
        Entrant(ARRAY, ["sh", "-ec", WATCHED, jobs], check, is_peer=True),
    ]
    with Slurm(settings={"MaxArraySize": jobs + 1, "MaxJobCount": 10 * jobs}) as slurm:
        os.environ["SLURM_CONF"] = str(slurm.conf)
        for entrant in entrants:
            entrant.prepare = lambda folder: wait_for(lambda: not slurm.run("squeue", "-h"), "room")
        title = f"{jobs:,} jobs that write one line, on 2 nodes of 8 slots"
        with plain_folder() as top:
            ratios = race(title, entrants, given.rounds, not given.no_array, top)
    goals = [
        (f"{max(allocations)} allocations; the goal is {WORKERS}", max(allocations) <= WORKERS)
    ]
    if ratio := ratios.get(ARRAY):
        goals.append((f"{ratio:.1f}x as fast as the array; the goal is 5x", ratio >= 5))
    if ratio := ratios.get(HYPERQUEUE):
        goals.append((f"{1 / ratio:.2f}x HyperQueue's time; the goal is 1.5x", 1 / ratio <= 1.5))
    for text, is_met in goals:
        print(f"{'met   ' if is_met else 'MISSED'} {text}")
    sys.exit(not all(is_met for _, is_met in goals))


if __name__ == "__main__":
    main()
