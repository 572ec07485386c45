"""Jobs with several ranks, on several nodes of a real Slurm and locally."""

import signal
import subprocess

import pytest

from batchyard import Batch, InvalidInput
from support import is_alive, needs, wait_for

pytestmark = pytest.mark.xdist_group("slurm-nodes")

SUM = """
    #include <mpi.h>
    #include <stdio.h>
    int main(int count, char **words) {
        int rank, size, sum;
        MPI_Init(&count, &words);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
        MPI_Comm_size(MPI_COMM_WORLD, &size);
        rank += 1;
        MPI_Reduce(&rank, &sum, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
        if (rank == 1) printf("%d ranks sum to %d\\n", size, sum);
        return MPI_Finalize();
    }
"""
TOLD = 'echo "$BATCHYARD_NODES $BATCHYARD_RANKS $BATCHYARD_LEADER $BATCHYARD_CPUS"'


@pytest.mark.slow
@needs("mpicc.mpich")
def test_an_mpi_program_sums_over_four_ranks_on_two_nodes(site, project):
    site.configure('scratch = "/tmp"', "workers = 1")
    subprocess.run(["mpicc.mpich", project.write("sum.c", SUM), "-o", project / "sum"], check=True)
    script = f"""{{
        {TOLD}
        srun sh -c 'echo $SLURMD_NODENAME $SLURM_CPUS_PER_TASK' | sort | xargs
        srun --mpi=pmi2 "$program"
        mpirun.mpich "$program"
        echo "$PWD"
    }} > "$out" """
    batch = Batch("mpi", env={"UCX_TLS": "sm,self"})
    batch.shell(script, inputs={"program": "sum"}, outputs={"out": "o"}, nodes=2, ranks=4, cpu=2)
    batch.run()
    *lines, scratch = project.read("o").splitlines()
    assert lines == ["2 4 n1 2", "n1 2 n1 2 n2 2 n2 2", *["4 ranks sum to 10"] * 2]
    assert scratch.startswith(str(project.folder))


@pytest.mark.slow
def test_cancelling_ends_every_rank(site, project):
    script = """srun sh -c 'echo $$ $SLURMD_NODENAME >> "$LEDGER"; exec sleep 600'"""
    driver = project.start("map", script, "--count", "1", "--nodes", "2", "--ranks", "3")
    project.wait_for_ledger(3)
    driver.send_signal(signal.SIGINT)
    project.finish(driver, 130)
    assert "Warning" not in project.cli("logs", "map/0", "--stderr").stdout
    pids, nodes = zip(*map(str.split, project.ledger()), strict=True)
    assert sorted(nodes) == ["n1", "n1", "n2"]
    wait_for(lambda: not any(map(is_alive, map(int, pids))), 10)


def test_locally_ranks_reserve_their_cores(project):
    batch = Batch("local")
    batch.shell(f'{TOLD} > "$out"', outputs={"out": "o"}, ranks=3, cpu=2)
    project.write("batchyard.toml", '[targets.small]\nbackend = "local"\ncpu = 5\n')
    with pytest.raises(InvalidInput, match="asks for 6 cores"):
        batch.run(on="small")
    batch.run(parallel=6)
    assert project.read("o") == "1 3 localhost 2\n"


@pytest.mark.parametrize(
    ("on", "options", "cause"),
    [
        ("local", {"nodes": 2}, "cannot have 2 nodes"),
        ("slurm", {"nodes": 3, "ranks": 2}, "at least as many ranks"),
        ("slurm", {"nodes": 2, "image": "ubuntu"}, "cannot have an image"),
    ],
)
def test_what_a_target_cannot_do_is_refused(project, on, options, cause):
    batch = Batch("refused")
    batch.shell("true", **options)
    with pytest.raises(InvalidInput, match=cause):
        batch.run(on=on, dry_run=True)


@pytest.mark.slow
@pytest.mark.parametrize(("option", "what"), [("ranks", "ranks"), ("nodes", "2 nodes")])
@pytest.mark.parametrize(
    "target",
    [
        'backend = "aws-batch", queue = "q", workdir = "s3://bucket/w"',
        'backend = "google-batch", project = "p", region = "us-east1", workdir = "gs://bucket/w"',
    ],
    ids=["aws", "google"],
)
def test_the_clouds_refuse_ranks_and_nodes(project, target, option, what):
    project.write("batchyard.toml", f"targets.cloud = {{ {target} }}")
    batch = Batch("refused")
    batch.shell("true", **{option: 2})
    with pytest.raises(InvalidInput, match=f"cannot have {what}"):
        batch.run(on="cloud")
