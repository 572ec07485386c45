"""What the tests share: a project folder with commands to run in it, and ways to wait."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from batchyard import Batch
from batchyard.journal.rows import Ending
from batchyard.runtime.base import files
from batchyard.runtime.process.trees import Table, Tree

BATCHYARD = [sys.executable, "-m", "batchyard"]
REPOSITORY = Path(__file__).parent.parent


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.01)
    return value


def is_alive(pid):
    return pid in Table().began


def _is_shared_connection(pid):
    with contextlib.suppress(OSError):
        return b"-oControlPersist" in Path(f"/proc/{pid}/cmdline").read_bytes()


def ran(run):
    """The names of the jobs that a `Run` executed."""
    return {job.name for job in run.jobs if run._reports[job._index].attempts}


ENDLESS = 1 << 42
"""The size of a file that no test lives to read."""


def sparse(path, text, size=files.LARGE):
    """A large file that begins with `text`, and takes no room."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w") as file:
        file.write(text)
        file.truncate(size)
    return path


class Project:
    """Scripts find `$LEDGER`, a file to append to, and `$GATES`, a folder for files to wait for."""

    WAIT = 'until [ -e "$GATES/open" ]; do sleep 0.02; done'

    def __init__(self, folder):
        self.folder = Path(folder)
        self.ledger_file = self.folder.parent / "ledger"
        self.gates = self.folder.parent / "gates"
        self.gates.mkdir(exist_ok=True)
        self.variables = {"LEDGER": str(self.ledger_file), "GATES": str(self.gates)}
        self._earlier = {name: os.environ.get(name) for name in self.variables}
        os.environ.update(self.variables)
        self._started = []
        self.equipped = {}
        """The options of a job that needs Python or bash, where the target's image has neither."""
        self.cloud_workers = False
        self.bucket = None
        """For the inputs and outputs of a target that cannot read S3."""

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, text):
        path = self / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def edit(self, name, old, new):
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new))

    def read(self, name):
        return (self / name).read_text()

    def ledger(self):
        return self.ledger_file.read_text().splitlines() if self.ledger_file.exists() else []

    def counts(self):
        return dict(Counter(self.ledger()))

    def wait_for_ledger(self, count):
        wait_for(lambda: len(self.ledger()) >= count)

    def open_gate(self, name="open"):
        (self.gates / name).touch()

    def start(self, *arguments, command=BATCHYARD, env=None, **options):
        process = subprocess.Popen(
            [*command, *arguments],
            cwd=self.folder,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="surrogateescape",
            start_new_session=True,
            **options,
        )
        self._started.append(process)
        return process

    def finish(self, process, status=0):
        stdout, stderr = process.communicate(timeout=240)
        assert "unexpected event" not in stderr, stderr
        assert status is None or process.returncode == status, stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def cli(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)

    def python(self, *arguments, status=0, **options):
        return self.cli(*arguments, command=[sys.executable], status=status, **options)

    def jobs(self, *arguments, **options):
        """Run a command with --json, and return its jobs by name."""
        document = json.loads(self.cli(*arguments, "--json", **options).stdout)
        return {job["name"]: job for job in document["jobs"]}

    def states(self, *arguments, **options):
        return {name: job["state"] for name, job in self.jobs(*arguments, **options).items()}

    def processes(self):
        """All that was started from this project and is still alive, but ssh's shared connection."""
        marked = Table().marked(f"LEDGER={self.ledger_file}") - {os.getpid()}
        return {pid for pid in marked if not _is_shared_connection(pid)}

    def workers(self):
        table = Table()
        marked = table.marked(f"LEDGER={self.ledger_file}")
        command = ["ps", "-ww", "-o", "pid=,command=", "-p", ",".join(map(str, marked or [1]))]
        listing = subprocess.run(command, capture_output=True, text=True).stdout
        return {int(line.split()[0]) for line in listing.splitlines() if "runtime.worker" in line}

    def close(self):
        for name, value in self._earlier.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
        tree = Tree(f"LEDGER={self.ledger_file}", set())
        wait_for(lambda: tree.end(Table(), grace=0))
        for process in self._started:
            process.communicate()


_HOLD = "import time; held = b'x' * (150 << 20)"
PAIR_OF_HOGS = f"""mkfifo over
    {sys.executable} -c "{_HOLD}; print(flush=True); open('over').read()" < /dev/null |
    {{ {sys.executable} -c "{_HOLD}; input(); time.sleep(3)"; echo > over; }}
"""
"""Two processes that hold 150 MiB each at the same time."""


def peak_mebibytes(work, *arguments, **options):
    """Runs a job, and returns the peak that the journal has of it."""
    batch = Batch("peak")
    (batch.python if callable(work) else batch.shell)(work, *arguments, **options)
    batch.run()
    with contextlib.closing(sqlite3.connect(batch._layout.journal)) as journal:
        [(ending,)] = journal.execute("SELECT ending FROM attempts ORDER BY id DESC LIMIT 1")
    return msgspec.json.decode(ending, type=Ending).peak_memory / 2**20
