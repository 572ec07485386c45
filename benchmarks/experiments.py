"""A started batch: an Optuna loop against `ProcessPoolExecutor`, a kill, and the cost of a job.

The trials sleep, so the two loops run at the same time and meet the same load.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import batchyard

PROGRAM = Path(__file__).parent / "programs/tuning.py"
SLOTS, TRIALS = 4, 80


def start(way: str, folder: Path) -> subprocess.Popen[bytes]:
    folder.mkdir(exist_ok=True)
    command = [sys.executable, PROGRAM, way, str(SLOTS), str(TRIALS)]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE)


def ledger(folder: Path) -> list[list[float]]:
    lines = (folder / "ledger").read_text().splitlines() if (folder / "ledger").exists() else []
    return [list(map(float, line.split())) for line in lines]


def loop(way: str, folder: Path) -> tuple[float, float, bytes]:
    """The whole program's seconds, the share of slots busy until the last start, the best value."""
    began = time.perf_counter()
    best = start(way, folder).communicate()[0]
    seconds, trials = time.perf_counter() - began, ledger(folder)
    first, last = min(t[1] for t in trials), max(t[1] for t in trials)
    busy = sum(min(end, last) - begin for _, begin, end in trials) / (last - first) / SLOTS
    return seconds, busy, best


def against_the_pool(top: Path) -> bytes:
    with ThreadPoolExecutor() as threads:
        pool, ours = threads.map(loop, ("pool", "batch"), (top / "pool", top / "batch"))
    if not ours[2] or ours[2] != pool[2]:
        raise SystemExit("wrong result: the best value")
    print(
        f"{TRIALS} trials on {SLOTS} slots: {ours[0]:.1f} s, {ours[0] / pool[0]:.3f}x the pool's "
        f"{pool[0]:.1f} s; slots busy {ours[1]:.1%}, and the pool's {pool[1]:.1%}"
    )
    return ours[2]


def after_a_kill(folder: Path, best: bytes) -> None:
    process, rows = start("batch", folder), 0
    while rows < TRIALS // 2:
        if process.poll() is not None:
            raise SystemExit("the loop ended before it could be killed")
        time.sleep(0.3)
        if ledger(folder):
            rows = sum(
                row["result"] is not None for row in batchyard.load("tuning", folder).table()
            )
    process.kill()
    process.wait()
    if start("batch", folder).communicate()[0] != best:
        raise SystemExit("wrong result: the best value after a kill")
    counts = Counter(x for x, _, _ in ledger(folder))
    print(
        f"killed when another process had read {rows} results, and run again: "
        f"{len(counts)} trials, {counts.total() - len(counts)} repeated"
    )


def adding(folder: Path) -> None:
    folder.mkdir()
    with chdir(folder):
        batch, spans = batchyard.Batch("adding"), []
    with batch.start(quiet=True) as run:
        task = batch.task(abs).options(after=[batch.shell("sleep 3600")])
        for first in range(0, 20_000, 2000):
            began = time.process_time()
            for number in range(first, first + 2000):
                task(number)
            spans.append((time.process_time() - began) / 2000)
        run.cancel()
    print(
        f"adding a job: {spans[0] * 1000:.2f} ms of CPU for the first 2,000, "
        f"and {spans[-1] / spans[0]:.2f}x that after 18,000"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        after_a_kill(Path(top, "killed"), against_the_pool(Path(top)))
        adding(Path(top, "adding"))
