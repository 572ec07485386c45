"""How the cost grows with the work, how well a real graph is packed, and what waiting costs."""

import csv
import os
import random
import statistics
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import reports
from harness import BATCHYARD, Timing, timed
from races import PROGRAMS, has_squares, is_gathered, ours


def _check(is_right: bool, what: str) -> None:
    if not is_right:
        raise SystemExit(f"wrong result: {what}")


def scale(top: Path) -> None:
    print("\necho jobs, run", flush=True)
    per_job, status = {}, defaultdict(list)
    for count in (100, 10_000, 100_000):
        (folder := top / str(count)).mkdir()
        timing = timed(ours("echo", count), folder)
        _check(is_gathered(folder, count), f"{count} jobs")
        per_job[count] = timing.seconds / count
        sizes = [len(folders + files) for _, folders, files in os.walk(folder / ".batchyard")]
        print(
            f"  {count:9,} jobs: {1000 * per_job[count]:.2f} ms a job, {timing.megabytes:.0f} MB;"
            f" {sum(sizes)} entries left in .batchyard, at most {max(sizes)} in a folder",
            flush=True,
        )
    print(f"  a job at 100,000 against one at 10,000: {per_job[100_000] / per_job[10_000]:.2f}x")
    for count in (100, 100_000) * 7:
        timing = timed([BATCHYARD, "status"], top / str(count))
        _check(f"{count + 1:,} succeeded" in timing.printed, "status")
        status[count].append(timing.seconds)
    ratio = statistics.median(status[100_000]) / statistics.median(status[100])
    print(f"  status of 100,000 against that of 100: {ratio:.2f}x")
    for count in (10_000, 100_000):
        reports.report(top / str(count), count, count * per_job[count])


def plan(top: Path, jobs: int) -> None:
    print("\nplanning echo jobs and a gather, in a dry run", flush=True)
    timings = {}
    for count in sorted({min(jobs, 1_000_000), jobs}):
        timing = timings[count] = timed(ours("dry", count), top)
        _check(f"{count + 1:,} jobs would run" in timing.printed, "the dry run")
        print(f"  {count:10,} jobs: {_cost(timing, count)}", flush=True)
    if len(timings) > 1:
        few, many = (timing.cpu_seconds / count for count, timing in timings.items())
        print(f"  a job's CPU time against one of a million: {many / few:.2f}x")


def million(top: Path, jobs: int, work: str) -> None:
    print(f"\n{jobs:,} jobs ({work}), run to the end", flush=True)
    total = jobs + (work == "echo")
    for when, state in (("first", "succeeded"), ("again", "reused")):
        timing = timed(ours(work, jobs), top)
        _check(f"bench: {total:,} {state} in" in timing.printed, f"the jobs that were {state}")
        if work == "echo":
            _check(is_gathered(top, jobs), "the outputs")
        else:
            _check(has_squares(jobs, top, timing.printed), "the results")
        print(f"  {when}: {_cost(timing, jobs)}", flush=True)


def _cost(timing: Timing, jobs: int) -> str:
    return (
        f"{timing.seconds:.1f} s, {timing.megabytes:,.0f} MB; for each job"
        f" {timing.cpu_seconds / jobs * 1e6:.1f} µs of CPU and {timing.megabytes / jobs * 1e6:,.0f} bytes"
    )


def _made_up_graph() -> dict[str, tuple[float, list[str]]]:
    """Three lanes that fan out and in twice, with seeded times."""
    chance, graph = random.Random(1), {}
    for lane in range(3):
        wide = [f"wide{lane}-{n}" for n in range(30)]
        graph |= {job: (chance.uniform(8, 20), []) for job in wide}
        pairs = {
            f"pair{lane}-{n}": (chance.uniform(0.1, 1), chance.sample(wide, 2)) for n in range(150)
        }
        graph |= pairs | {f"fit{lane}": (chance.uniform(2, 25), list(pairs))}
        graph |= {f"fix{lane}-{n}": (chance.uniform(0.5, 3), [f"fit{lane}"]) for n in range(30)}
    return graph


def packing(top: Path, table: str | None) -> None:
    graph = _made_up_graph()
    if table:
        with open(table) as file:
            graph = {
                row["job"]: (float(row["seconds"]), row["parents"].replace(",", " ").split())
                for row in csv.DictReader(file, delimiter="\t")
            }
    path: dict[str, float] = {}
    lines = ["job\tseconds\tparents"]
    for job in TopologicalSorter({job: row[1] for job, row in graph.items()}).static_order():
        seconds, parents = graph[job][0] / 10, graph[job][1]
        path[job] = seconds + max((path[parent] for parent in parents), default=0)
        lines.append(f"{job}\t{seconds:.4f}\t{','.join(parents)}")
    (top / "graph.tsv").write_text("\n".join(lines) + "\n")
    bound = max(*path.values(), sum(seconds for seconds, _ in graph.values()) / 10 / 16)
    print(f"\n{len(graph)} sleeps at a tenth, -j 16, against the lower bound of {bound:.2f} s")
    for when in ("times unknown", "times known", "times known", "times known"):
        printed = timed([sys.executable, PROGRAMS / "sleeps.py", "graph.tsv"], top).printed
        seconds, count = printed.splitlines()[-1].split()
        _check(int(count) == len(graph), "the sleeps")
        print(f"  {when:14}{float(seconds) / bound:6.3f}x", flush=True)


_MEASURED = """
import resource, sys, time
from batchyard import Batch
batch = Batch(sys.argv[1])
{jobs}
before = time.process_time()
batch.run(quiet=True)
print(time.process_time() - before, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def rest(top: Path) -> None:
    def driver(name: str, jobs: str) -> tuple[float, float, float]:
        timing = timed([sys.executable, "-c", _MEASURED.format(jobs=jobs), name], top)
        cpu, peak = timing.printed.split()
        return timing.seconds, float(cpu), float(peak)

    brief, long = (driver(f"wait{n}", f"batch.shell('sleep {n}')") for n in (1, 21))
    print(f"\na driver that waits: {100 * (long[1] - brief[1]) / 20:.2f}% of a core", flush=True)
    loud = driver("loud", "batch.shell('head -c 5000000000 /dev/zero')")
    _check([p.stat().st_size for p in top.rglob("stdout")] == [5_000_000_000], "the log")
    print(f"the driver's memory with 5 GB printed, against nothing: {loud[2] / brief[2]:.2f}x")
    share = "value = bytes(range(256)) * 200_000\nfor n in range({}): batch.python(id, value, name=str(n))"
    one, many = (driver(f"share{n}", share.format(n)) for n in (1, 200))
    stored = sum(p.stat().st_size for p in (top / ".batchyard/share200").rglob("*"))
    print(
        f"a 51 MB value given to 200 jobs, against one: {many[2] / one[2]:.2f}x the driver's memory,"
        f" {stored / 51.2e6:.2f}x its size on disk"
    )


def array(top: Path) -> None:
    print("\nthe driver's memory with 200 MB given to four jobs, against only holding it")
    for kind in ("array", "frame"):
        peaks = {}
        for way in ("hold", "batch", "global", "executor"):
            (folder := top / f"{kind}-{way}").mkdir()
            timing = timed([sys.executable, PROGRAMS / "large_value.py", kind, way], folder)
            *results, peak = timing.printed.splitlines()[-1].split()
            _check(results == ["24999999"], f"the {kind}, by {way}")
            peaks[way] = int(peak)
            ratio = peaks[way] / peaks["hold"]
            print(f"  {kind:6}{way:10}{ratio:5.2f}x {timing.seconds:6.2f} s", flush=True)
