"""The cost of a job, against the floor and the peers. Each list starts with what it is a ratio to."""

import sys
from functools import partial
from pathlib import Path

from harness import BATCHYARD, HERE, Entrant, peer_program, timed

PROGRAMS = HERE / "programs"


def ours(work: str, count: int) -> list[object]:
    return [sys.executable, PROGRAMS / "with_batchyard.py", work, count]


def _peer(name: str, work: str, count: int) -> list[object]:
    return [peer_program(name), PROGRAMS / "with_peers.py", name, work, count]


def _snakemake(work: str, count: int, *flags: str) -> list[object]:
    config = ["--config", f"work={work}", f"count={count}"]
    return [
        peer_program("snakemake", "snakemake"),
        "-s",
        PROGRAMS / "Snakefile",
        "-c2",
        *flags,
        *config,
    ]


def is_gathered(folder: Path, count: int) -> bool:
    return (folder / "all.txt").read_text().split() == list(map(str, range(count)))


def _shell_race(work: str, count: int, commands: list[str], last: str, check) -> list[Entrant]:
    def prepare(folder: Path) -> None:
        (folder / "out").mkdir()
        (folder / "0.txt").write_text("link\n")
        (folder / "commands").write_text("\0".join(commands))

    width = 1 if work == "chain" else 2
    # GNU parallel keeps a log to resume from, as we do.
    parallel = f"parallel --will-cite -0 -j{width} --joblog log -a commands"
    peers = {
        "HyperQueue": _peer("hyperqueue", work, count),
        "Parsl": _peer("parsl", work, count),
        "Snakemake": _snakemake(work, count),
    }
    return [
        Entrant(
            "xargs",
            ["sh", "-ec", f"xargs -0 -n1 -P{width} bash -c < commands; {last}"],
            check,
            prepare,
        ),
        Entrant("batchyard", ours(work, count), check, prepare),
        Entrant(
            "GNU parallel",
            ["sh", "-ec", f"{parallel}; {last}"],
            check,
            prepare,
            True,
            needs="parallel",
        ),
        *(Entrant(name, command, check, prepare, True) for name, command in peers.items()),
    ]


def echo(count: int = 1000) -> list[Entrant]:
    commands = [f"echo {n} > out/{n}.txt" for n in range(count)]
    gather = "cat " + " ".join(f"out/{n}.txt" for n in range(count)) + " > all.txt"
    return _shell_race(
        "echo", count, commands, gather, lambda folder, _: is_gathered(folder, count)
    )


def chain(count: int = 200) -> list[Entrant]:
    sources = ["0.txt", *(f"out/{n}.txt" for n in range(1, count))]
    commands = [f"cat {source} > out/{n}.txt" for n, source in enumerate(sources, 1)]
    return _shell_race(
        "chain",
        count,
        commands,
        ":",
        lambda folder, _: (folder / f"out/{count}.txt").read_text() == "link\n",
    )


def has_squares(count: int, folder: Path, printed: str) -> bool:
    return str(sum(n * n for n in range(count))) in printed.split()


def isolated(work: str, count: int = 1000) -> list[Entrant]:
    check = partial(has_squares, count)
    return [
        Entrant("forking Pool", [sys.executable, *_peer("forks", work, count)[1:]], check),
        Entrant("batchyard", ours(work, count), check),
    ]


def calls(count: int = 5000) -> list[Entrant]:
    check = partial(has_squares, count)
    return [
        Entrant("ProcessPoolExecutor", [sys.executable, *_peer("pool", "calls", count)[1:]], check),
        Entrant("batchyard isolate=False", ours("calls", count), check),
        Entrant("batchyard Executor", ours("executor", count), check),
        Entrant("Dask", _peer("dask", "calls", count), check, is_peer=True),
        Entrant("Parsl", _peer("parsl", "calls", count), check, is_peer=True),
    ]


def dry(count: int = 100_000) -> list[Entrant]:
    def makefile(folder: Path) -> None:
        with open(folder / "Makefile", "w") as file:
            file.write("all.txt:")
            file.writelines(f" out/{n}.txt" for n in range(count))
            file.write("\n\txargs cat < list > $@\nout/%.txt:\n\techo $* > $@\n")

    def says(words: str):
        return lambda folder, printed: words in printed and not (folder / "out").exists()

    return [
        Entrant("make -n", ["make", "-n"], says(f"out/{count - 1}.txt\nxargs"), makefile),
        Entrant("batchyard", ours("dry", count), says(f"{count + 1:,} jobs would run")),
        Entrant("Snakemake", _snakemake("echo", count, "-n"), says(str(count + 1)), is_peer=True),
    ]


def rerun(count: int = 1000) -> list[Entrant]:
    def again(name: str, command: list[object], words: str) -> Entrant:
        # One finished folder serves every round, as Snakemake takes a minute to fill it.
        finished: list[Path] = []

        def prepare(folder: Path) -> None:
            if finished:
                finished.pop().rename(folder / "project")
            else:
                (folder / "project").mkdir()
                timed(command, folder / "project")
            finished.append(folder / "project")

        def check(folder: Path, printed: str) -> bool:
            return words in printed and is_gathered(folder / "project", count)

        return Entrant(name, command, check, prepare, name != "batchyard", within="project")

    return [
        again("Snakemake", _snakemake("echo", count), "Nothing to be done"),
        again("batchyard", ours("echo", count), f"{count + 1:,} reused"),
    ]


def start() -> list[Entrant]:
    def python(code: str) -> Entrant:
        return Entrant(
            code, [sys.executable, "-c", f"{code}; print('ok')"], lambda _, p: p == "ok\n"
        )

    version = [peer_program("snakemake", "snakemake"), "--version"]
    return [
        Entrant("snakemake --version", version, lambda _, p: p[0].isdigit(), is_peer=True),
        Entrant("batchyard --help", [BATCHYARD, "--help"], lambda _, p: "Commands:" in p),
        python("import batchyard"),
        python("from batchyard import Batch"),
    ]


RACES = {
    "echo": ("1,000 echo jobs and a gather", echo),
    "fuse": ("the same echo jobs on a FUSE mount", echo),
    "chain": ("a chain of 200", chain),
    "calls": ("5,000 small Python calls", calls),
    "isolated": ("5,000 small Python calls, a process each", partial(isolated, "isolated", 5000)),
    "frames": ("1,000 calls that use pandas, a process each", partial(isolated, "frames")),
    "dry": ("a dry run of 100,000 jobs", dry),
    "rerun": ("a rerun of 1,000 with nothing to do", rerun),
    "start": ("starting", start),
}
