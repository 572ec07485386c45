"""Kills real processes at seeded random times, and counts what was lost or repeated.

    python tests/crash/storm.py --kills 1000

Most kills hit the driver alone, and then every job must run exactly once. The others hit the
worker and the jobs too, as a reboot does, and then only an attempt with no outcome may be repeated.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from batchyard.runtime.process.trees import Table

BATCH = r"""
import os, time
from batchyard import Batch, Temp

NOTE = 'echo "$BATCHYARD_JOB $BATCHYARD_ATTEMPT" >> "$LEDGER"; '
WIDTH = int(os.environ["WIDTH"])

def count(n, files=()):
    with open(os.environ["LEDGER"], "a") as ledger:
        print(os.environ["BATCHYARD_JOB"], os.environ["BATCHYARD_ATTEMPT"], file=ledger)
    return n + sum(len(file.read_text().split()) for file in files)

batch = Batch("storm")
totals = []
for n in range(WIDTH):
    pair = batch.shell(
        NOTE + 'echo begin | tee "$a" "$d/x" > "$b"; sleep "0.0$((n % 5))"; '
        'echo end | tee -a "$a" "$d/x" >> "$b"',
        name=f"pair/{n}", params={"n": n},
        outputs={"a": f"out/{n}.a", "b": f"out/{n}.b", "d": f"out/{n}.d/"},
    )
    both = batch.shell(
        NOTE + 'cat "$a" "$b" > "$out"',
        name=f"both/{n}", inputs={"a": pair["a"], "b": pair["b"]}, outputs={"out": Temp("both")},
    )
    totals.append(batch.python(count, 0, name=f"count/{n}", inputs={"files": [both["out"]]}))
totals += [batch.python(count, 1, name=f"quick/{n}") for n in range(5 * (WIDTH - 1))]
batch.shell(
    NOTE + 'echo $(( $(IFS=+; echo "${totals[*]}") )) > "$out"',
    name="total", params={"totals": totals}, outputs={"out": "total"},
)
batch.run(parallel=3, quiet=True)
"""


class Round:
    """One batch, run until it is done."""

    def __init__(self, folder, width, ledger=None):
        self.folder, self.width = Path(folder), width
        self.ledger = ledger or self.folder / "ledger"
        self.ledger.touch()
        (self.folder / "x.py").write_text(BATCH)
        self.excused = set()
        self.faults = Counter()

    def start(self, *command):
        variables = {"LEDGER": str(self.ledger), "WIDTH": str(self.width)}
        return subprocess.Popen(
            [sys.executable, *command, "x.py"], cwd=self.folder, env=os.environ | variables
        )

    def processes(self):
        return Table().marked(f"LEDGER={self.ledger}")

    def attempts(self):
        return [line.split() for line in self.ledger.read_text().splitlines()]

    def reboot(self):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            seen = set()
            while fresh := self.processes() - seen:
                seen |= fresh
                for pid in fresh:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
        while self.processes():
            time.sleep(0.005)
        recorded = set()
        for log in self.folder.glob(".batchyard/storm/work/local/*/*/reports"):
            reports = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
            recorded |= {report["key"] for report in reports if report.get("status") == "ok"}
        self.excused |= {key for _, key in self.attempts()} - recorded

    def look_for_partial_outputs(self):
        for path in self.folder.glob("out/*"):
            file = path / "x" if path.is_dir() else path
            self.faults["partial outputs"] += (
                not file.exists() or file.read_text() != "begin\nend\n"
            )

    def audit(self):
        self.look_for_partial_outputs()
        jobs = 3 * self.width + 5 * (self.width - 1) + 1
        attempts = self.attempts()
        last = dict(attempts)
        self.faults["repeated"] += sum(
            last[job] != key and key not in self.excused for job, key in attempts
        )
        self.faults["repeated"] += len(attempts) - len({key for _, key in attempts})
        total = self.folder / "total"
        is_right = total.exists() and int(total.read_text()) == 9 * self.width - 5
        missing = 3 * self.width - len(list(self.folder.glob("out/*")))
        self.faults["lost"] += jobs - len(last) + abs(missing) + (not is_right)
        deadline = time.monotonic() + 10
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.faults["processes left"] += len(self.processes())
        return self.faults


def storm(kills, seed):
    chance = random.Random(seed)
    done, faults = Counter(), Counter()
    while done.total() < kills:
        with tempfile.TemporaryDirectory() as folder:
            batch = Round(folder, width=10)
            reboots = chance.random() < 0.4
            while True:
                begun = len(batch.attempts())
                driver = batch.start()
                # Mostly after its first job has begun, or most kills would hit Python's start-up.
                if chance.random() < 0.8:
                    while len(batch.attempts()) == begun and driver.poll() is None:
                        time.sleep(0.002)
                try:
                    status = driver.wait(chance.uniform(0, 0.15) if done.total() < kills else 120)
                    faults["failed runs"] += status != 0
                    break
                except subprocess.TimeoutExpired:
                    is_reboot = reboots and chance.random() < 0.6
                    batch.reboot() if is_reboot else driver.kill()
                    driver.wait()
                    done["everything" if is_reboot else "the driver"] += 1
                batch.look_for_partial_outputs()
            faults.update(batch.audit())
    return done, faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    done, faults = storm(**vars(parser.parse_args()))
    print("killed:", ", ".join(f"{what} {count} times" for what, count in done.items()))
    print(", ".join(f"{count} {fault}" for fault, count in faults.items()))
    sys.exit(faults.total() > 0)
