"""What a conda environment that is already built adds to each job. It needs conda-forge."""

import os
import statistics
import tempfile
import time

from batchyard import Batch

JOBS, ROUNDS = 60, 5


def milliseconds(kind: str, conda: list[str]) -> float:
    """For each job, one at a time."""
    batch = Batch(f"{kind}-{len(conda)}", conda=conda, cache=False)
    for number in range(JOBS):
        if kind == "script":
            batch.shell("true", name=str(number))
        else:
            batch.python(abs, number, name=str(number))
    began = time.perf_counter()
    batch.run(parallel=1, quiet=True)
    return (time.perf_counter() - began) / JOBS * 1000


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        os.chdir(folder)
        os.environ["CONDA_CHANNELS"] = "conda-forge"
        for kind in ("script", "function"):
            pairs = [[milliseconds(kind, c) for c in ([], ["jq"])] for _ in range(1 + ROUNDS)]
            plain, inside = map(statistics.median, zip(*pairs[1:], strict=True))
            print(
                f"{kind:8} {plain:5.1f} ms, and {inside:5.1f} ms in an environment: "
                f"{inside - plain:+.1f} ms, {inside / plain:.1f}x"
            )
