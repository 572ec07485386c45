"""The same work for the peers that have a Python interface: PEER WORK COUNT."""

import os
import sys

peer, work, count = sys.argv[1], sys.argv[2], int(sys.argv[3])


def square(x):
    return x * x


def square_in_a_frame(x):
    import pandas

    return int(pandas.DataFrame({"x": [x]}).x.pow(2).sum())


def stages():
    """Lists of commands. Each list needs the one before it."""
    if work == "chain":
        sources = ["0.txt", *(f"out/{n}.txt" for n in range(1, count))]
        return [[f"cat {source} > out/{n}.txt"] for n, source in enumerate(sources, 1)]
    gather = "cat " + " ".join(f"out/{n}.txt" for n in range(count)) + " > all.txt"
    return [[f"echo {n} > out/{n}.txt" for n in range(count)], [gather]]


def pool():
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(2) as executor:
        print(sum(f.result() for f in [executor.submit(square, n) for n in range(count)]))


def forks():
    """A process for each call, forked from one that has imported what they need."""
    import multiprocessing

    function = square_in_a_frame if work == "frames" else square
    function(0)
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as workers:
        print(sum(workers.map(function, range(count), chunksize=1)))


def dask():
    from dask.distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        print(sum(client.gather([client.submit(square, n) for n in range(count)])))


def parsl():
    import parsl
    from parsl.executors import HighThroughputExecutor, ThreadPoolExecutor

    if work == "calls":
        executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=2)
    else:
        executor = ThreadPoolExecutor(max_threads=2)
    with parsl.load(parsl.Config([executor], usage_tracking=0)):
        if work == "calls":
            app = parsl.python_app(square)
            print(sum(f.result() for f in [app(n) for n in range(count)]))
            return
        run, futures = parsl.bash_app(lambda command, inputs=(): command), []
        for stage in stages():
            futures = [run(command, inputs=futures) for command in stage]
        futures[0].result()


def hyperqueue():
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(server_dir=os.path.abspath("server")) as cluster:
        cluster.start_worker(WorkerConfig(cores=2))
        client, job, tasks = cluster.client(), Job(default_workdir=os.getcwd()), []
        for stage in stages():
            tasks = [job.program(["bash", "-c", command], deps=tasks) for command in stage]
        client.wait_for_jobs([client.submit(job)])


if __name__ == "__main__":
    {"pool": pool, "forks": forks, "dask": dask, "parsl": parsl, "hyperqueue": hyperqueue}[peer]()
