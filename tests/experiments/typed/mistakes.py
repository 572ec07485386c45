"""Each line that ends in `# wrong` must be caught, and no other."""

import batchyard
from batchyard import Batch, Executor, Job


def train(data: list[float], lr: float) -> float:
    return sum(data) * lr


def shout(text: str) -> str:
    return text.upper()


batch = Batch("sweep")
fit = batch.task(train, cpu=4)
job = fit([1.0], lr=0.1)

fit([1.0], lr="0.1")  # wrong
fit([1.0], rate=0.1)  # wrong
fit([1.0])  # wrong
fit([1.0], lr=0.1, cpu=4)  # wrong
fit.options(name="a")([1.0], lr=None)  # wrong
fit([1.0], lr=job)  # wrong
batch.task(shout)(job.value)  # wrong
job.value["train"]  # wrong
job.result().upper()  # wrong
job.result(timeout="1m")  # wrong
texts: Job[str] = job  # wrong
batch.python(shout, "a").result() + 1  # wrong
batch.task(train, cpus=4)  # wrong
fit.options(retries="many")  # wrong
fit.options(after=["train"])  # wrong
batch.shell("true", memroy="1G")  # wrong
batch.shell("true", stage_in="move")  # wrong
batch.python(train, [1.0], 0.1, cache="no")  # wrong
Batch("b", tiem="1h")  # wrong
Executor(memroy="1G")  # wrong
batch.start(paralel=2)  # wrong
batch.start(parallel="2")  # wrong
batchyard.load("sweep")[3]  # wrong


async def main() -> str:
    return await job  # wrong
