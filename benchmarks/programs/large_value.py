"""Holds a value of 200 MB, and may give it to jobs: array|frame hold|batch|global|executor."""

import resource
import sys

import numpy

kind, way = sys.argv[1:]
value = numpy.arange(25_000_000.0)
if kind == "frame":
    import pandas

    value = pandas.DataFrame(value.reshape(-1, 10), copy=False)


def last(of):
    return int(numpy.asarray(of).flat[-1])


if way == "hold":
    results = [last(value)]
elif way == "executor":
    from batchyard import Executor

    with Executor(2) as executor:
        results = list(executor.map(last, [value] * 4))
else:
    from batchyard import Batch

    batch = Batch("large")
    call = (last, value) if way == "batch" else (lambda: last(value),)
    jobs = [batch.python(*call, name=str(n)) for n in range(4)]
    batch.run(parallel=2)
    results = [job.result() for job in jobs]
print(*set(results), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
