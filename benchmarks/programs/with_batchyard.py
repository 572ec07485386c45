"""The benchmark's work, written for batchyard: WORK COUNT."""

import sys

import batchyard

work, count = sys.argv[1], int(sys.argv[2])


def square(x):
    return x * x


def square_in_a_frame(x):
    import pandas

    return int(pandas.DataFrame({"x": [x]}).x.pow(2).sum())


if work == "executor":
    with batchyard.Executor(parallel=2) as executor:
        print(sum(f.result() for f in [executor.submit(square, n) for n in range(count)]))
    sys.exit()

batch = batchyard.Batch("bench")
if work in ("calls", "isolated", "frames"):
    function = square_in_a_frame if work == "frames" else square
    jobs = [batch.python(function, n, isolate=work != "calls") for n in range(count)]
    batch.run(parallel=2)
    print(sum(job.result() for job in jobs))
elif work == "chain":
    link = "0.txt"
    for n in range(1, count + 1):
        job = batch.shell('cat "$x" > "$out"', inputs={"x": link}, outputs={"out": f"out/{n}.txt"})
        link = job["out"]
    batch.run(parallel=2)
else:
    jobs = [
        batch.shell('echo "$n" > "$out"', params={"n": n}, outputs={"out": f"out/{n}.txt"})
        for n in range(count)
    ]
    batch.shell(
        'xargs cat < "$parts_file" > "$out"',
        inputs={"parts": [job["out"] for job in jobs]},
        outputs={"out": "all.txt"},
    )
    batch.run(parallel=2, dry_run=work == "dry")
