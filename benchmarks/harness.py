"""Times whole processes, taking turns so that a noisy minute hits all alike, and checks each."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
BATCHYARD = str(Path(sys.executable).with_name("batchyard"))
_SLOW = 15
"""Seconds. A peer that takes longer is run only once."""


@dataclass
class Timing:
    seconds: float
    megabytes: float
    """The peak of its largest process."""
    printed: str
    cpu_seconds: float


@dataclass
class Entrant:
    name: str
    command: Sequence[object]
    check: Callable[[Path, str], bool]
    prepare: Callable[[Path], object] = lambda folder: None
    is_peer: bool = False
    within: str = "."
    """Where in its folder it starts."""
    needs: str | None = None
    """The program that must be installed, if that is not the command itself."""
    timings: list[Timing] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(timing.seconds for timing in self.timings)


def peer_program(peer: str, program: str = "python") -> Path:
    return HERE / ".peers" / peer / "bin" / program


def environment(program: object) -> dict[str, str]:
    # Every entrant may cache its bytecode, as it would for a user.
    variables = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    if folder := os.path.dirname(str(program)):
        variables["PATH"] = f"{folder}:{variables['PATH']}"
    return variables


def timed(command: Sequence[object], folder: Path) -> Timing:
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment(command[0]),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        # Only the end: a child starts with our peak memory as its own.
        output.seek(max(output.tell() - 100_000, 0))
        printed = output.read().decode(errors="replace")
    if process.returncode:
        raise SystemExit(f"{command} ended with {process.returncode}:\n{printed[-3000:]}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Timing(seconds, megabytes, printed, usage.ru_utime + usage.ru_stime)


def plain_folder() -> tempfile.TemporaryDirectory[str]:
    """One for a whole race, as the disk goes on working after a removal."""
    return tempfile.TemporaryDirectory(prefix="bench-")


@contextlib.contextmanager
def fuse_folder() -> Iterator[str | None]:
    """A folder in which every operation is a round trip to another process, as on a network disk."""
    if not shutil.which("bindfs"):
        print("\nbindfs is not installed, so nothing is measured on a FUSE mount")
        yield None
        return
    with plain_folder() as disk, plain_folder() as mount:
        subprocess.run(["bindfs", "--no-allow-other", disk, mount], check=True)
        try:
            yield mount
        finally:
            subprocess.run(["fusermount", "-uz", mount], check=True)


def race(
    title: str, entrants: Sequence[Entrant], rounds: int, peers: bool, top: str
) -> dict[str, float]:
    """Prints and returns each entrant's median time as a ratio to the first one's."""
    print(f"\n{title}", flush=True)
    present = []
    for entrant in entrants:
        if entrant.is_peer and not peers and entrant is not entrants[0]:
            continue
        if shutil.which(entrant.needs or str(entrant.command[0])):
            present.append(entrant)
        else:
            print(f"  {entrant.name} is not installed; see `make peers`")
    if entrants[0] not in present:
        return {}
    for _ in range(rounds):
        for entrant in present:
            if entrant.is_peer and entrant.timings and entrant.seconds > _SLOW:
                continue
            folder = Path(tempfile.mkdtemp(dir=top))
            entrant.prepare(folder)
            entrant.timings.append(timing := timed(entrant.command, folder / entrant.within))
            if not entrant.check(folder, timing.printed):
                raise SystemExit(f"{entrant.name} gave a wrong result:\n{timing.printed[-3000:]}")
    ratios = {entrant.name: entrant.seconds / present[0].seconds for entrant in present}
    for entrant in present:
        times = [timing.seconds for timing in entrant.timings]
        print(
            f"  {entrant.name:28}{ratios[entrant.name]:7.2f}x {entrant.seconds:8.3f} s"
            f"  ({min(times):.3f} to {max(times):.3f}, n={len(times)})"
            f"{max(timing.megabytes for timing in entrant.timings):7.0f} MB",
            flush=True,
        )
    return ratios
