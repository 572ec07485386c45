"""Runs a graph (a table of job, seconds, parents) as sleeps: GRAPH. Prints how long run() took."""

import csv
import sys
import time

from batchyard import Batch

batch, jobs = Batch("sleeps", cache=False), {}
with open(sys.argv[1]) as file:
    for row in csv.DictReader(file, delimiter="\t"):
        jobs[row["job"]] = batch.shell(
            'sleep "$seconds"',
            name=row["job"],
            params={"seconds": row["seconds"]},
            after=[jobs[parent] for parent in row["parents"].split(",") if parent],
        )
began = time.monotonic()
run = batch.run(parallel=16)
print(time.monotonic() - began, run.counts["succeeded"])
