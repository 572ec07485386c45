"""Measures what large inputs cost: the first job's start, the whole run, and a large directory.

Each run starts with no known digest, and reads from the disk.
Real files take `--gigabytes` of disk.
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import BATCHYARD, plain_folder, timed

JOBS = 2
_BLOCK = os.urandom(1 << 20)


def run(folder: Path, jobs: dict[str, object]) -> tuple[float, float]:
    """The seconds that the batch took, and the CPU time of all its processes."""
    (folder / "b.yaml").write_text(json.dumps({"jobs": jobs}))
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = timed([BATCHYARD, "run", "b.yaml", "-q", f"-j{JOBS}"], folder).seconds
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def write(path: Path, size: int, is_sparse: bool) -> None:
    with open(path, "wb") as file:
        for _ in range(0 if is_sparse else size // len(_BLOCK)):
            file.write(_BLOCK)
        file.truncate(size)
        os.fsync(file.fileno())


def sleepers(top: str, data: Path, seconds: float) -> tuple[float, float]:
    """When the first job started, and when the run ended. Each job has a file of `data`."""
    folder = Path(tempfile.mkdtemp(dir=top))
    jobs = {
        f"job-{path.name}": {
            "inputs": {"i": str(path)},
            "outputs": {"o": f"started-{path.name}"},
            "run": f'date +%s.%N > "$o"; sleep {seconds}',
        }
        for path in data.iterdir()
    }
    for path in data.iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.time()
    whole, _ = run(folder, jobs)
    starts = [float(path.read_text()) for path in folder.glob("started-*")]
    assert len(starts) == JOBS
    return min(starts) - began, whole


def medians(measures: list[Callable[[], tuple[float, float]]], rounds: int) -> list[list[float]]:
    """The measures take turns."""
    taken = [[measure() for measure in measures] for _ in range(rounds)]
    return [
        list(map(statistics.median, zip(*own, strict=True))) for own in zip(*taken, strict=True)
    ]


def large_files(top: str, gigabytes: float, is_sparse: bool, rounds: int) -> None:
    empty, large = Path(top, "empty"), Path(top, "large")
    for data, size in ((empty, 0), (large, int(gigabytes * 1e9 / JOBS))):
        data.mkdir()
        for number in range(JOBS):
            write(data / str(number), size, is_sparse)
    reading = sleepers(top, large, 0)[1]
    seconds = round(1.25 * reading, 1)
    floor, ours = medians([partial(sleepers, top, d, seconds) for d in (empty, large)], rounds)
    print(f"{gigabytes:g} GB of new inputs; a run that only reads them takes {reading:.1f} s")
    print(f"  first job's start  {ours[0] - floor[0]:+.2f} s  (with empty files {floor[0]:.2f} s)")
    print(f"  whole run          {ours[1] / seconds:.2f}x  (the jobs alone {seconds} s)")
    print(f"                     {ours[1] / floor[1]:.2f}x  (with empty files {floor[1]:.1f} s)")


def directory(top: str, files: int, jobs: int, rounds: int) -> None:
    def readers(data: Path) -> tuple[float, float]:
        job = {"each": {"count": jobs}, "inputs": {"d": f"{data}/"}, "run": "true"}
        return run(Path(tempfile.mkdtemp(dir=top)), {"read": job})

    folders = [Path(top, "few"), Path(top, "many")]
    for data, count in zip(folders, (10, files), strict=True):
        data.mkdir()
        for number in range(count):
            (data / str(number)).write_text(f"{number}\n")
    floor, ours = medians([partial(readers, data) for data in folders], rounds)
    print(f"{jobs} jobs on a directory of {files:,} files, against one of 10")
    print(f"  CPU                {ours[1] / floor[1]:.2f}x  ({ours[1]:.2f} s and {floor[1]:.2f} s)")
    print(f"  whole run          {ours[0] / floor[0]:.2f}x  ({ours[0]:.2f} s and {floor[0]:.2f} s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["files", "directory"])
    parser.add_argument("--gigabytes", type=float, default=20)
    parser.add_argument("--sparse", action="store_true", help="files that take no room on disk")
    parser.add_argument("--files", type=int, default=10_000, help="in the directory")
    parser.add_argument("--jobs", type=int, default=200, help="that read the directory")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with plain_folder() as top:
        if arguments.only != "directory":
            large_files(top, arguments.gigabytes, arguments.sparse, arguments.rounds)
        if arguments.only != "files":
            directory(top, arguments.files, arguments.jobs, arguments.rounds)
