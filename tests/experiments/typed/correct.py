"""Programs that type checkers must pass."""

from datetime import timedelta
from pathlib import Path
from typing import Any, assert_type

import batchyard
from batchyard import Batch, Executor, Job, JobOptions, Temp


def split(path: Path) -> dict[str, list[float]]:
    return {"train": [float(line) for line in path.read_text().split()]}


def train(data: list[float], lr: float, time: int = 1, name: str = "") -> float:
    return sum(data) * lr


def report(score: float) -> str:
    return f"{score}"


async def fetch(url: str) -> bytes:
    return url.encode()


large: JobOptions = {"cpu": 8, "memory": ["8G", "32G"], "time": timedelta(hours=1)}
batch = Batch("sweep", retries=2, env={"THREADS": 1})
data = batch.task(split).options(inputs={"path": "data.txt"})()
fit = batch.task(train, **large)
job = fit(data.value["train"], lr=0.1, time=3, name="a")
assert_type(job, Job[float])
assert_type(fit.options(name="b", after=[job], cpu=0.5)([1.0], 0.1).result(timeout=1), float)
assert_type(batch.task(report)(job.value).result(), str)
assert_type(batch.task(fetch)("a").result(), bytes)
assert_type(batch.python(report, job, cpu="250m").result(), str)

script = batch.shell(
    'date > "$out"', outputs={"out": Temp("d")}, after=[job, data], stage_in="link"
)
batch.save(script["out"], "date.txt")
as_in_release_one: list[Job] = [job, script]

with batch.start(on="slurm", force="train") as run:
    for each in run.as_completed():
        if each.result() > 0.9:
            run.cancel()
assert_type(run.table(), list[dict[str, Any]])
assert_type(batchyard.load("sweep", Path("."))["train/3"].arguments, str)

with Executor(2, on="local", memory="1G") as executor:
    assert_type(executor.submit(report, 0.5).result(), str)


async def main() -> None:
    assert_type(await job, float)
