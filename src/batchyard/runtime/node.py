"""Runs one element of an array, on a machine that a provider gave it and that sees the workdir.

An array's folder holds, for the element with index N:

    attempts-K       its attempt, as a line of JSON among those of its neighbours
    news/N.claim     created once, by the only execution that may run it
    news/N.outcome   written when nothing of the job is left running
    log-N            what was printed around the job, not by it
    work-N/          what its runner needs while it runs
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import json
import os
import sys
import time

from . import FORMAT, files
from .attempt.folders import Folders
from .runner import Runner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .formats import Attempt, Outcome
    from .pulling.access import Access

    _Reach = Callable[[Attempt], Access]

PER_FILE = 50
NEWS = "news"
EXIT_RECORDED = 80
"""The job failed, and its outcome says how."""
EXIT_CLAIMED = 81
"""An earlier execution has claimed the attempt, so this one did nothing."""
_SIGNAL_LAG = 0.3
"""A provider signals a job's processes one by one, so the job may die before we hear of it."""
_BRIEF_LAG = 0.03
"""For a success that shows no sign of catching signals, as every job pays for the wait."""


class Dismissed(Exception):
    """A worker's pool was removed. Nobody will read its outcome, so it leaves none behind."""


def attempts_name(index: int) -> str:
    return f"attempts-{index // PER_FILE}"


def claim_name(index: int) -> str:
    return f"{NEWS}/{index}.claim"


def outcome_name(index: int) -> str:
    return f"{NEWS}/{index}.outcome"


def log_name(index: int | str) -> str:
    return f"log-{index}"


def claim(path: str, data: bytes = b"") -> bool:
    # Not `makedirs`: an array whose folder was discarded must not come back to life.
    with contextlib.suppress(FileExistsError):
        os.mkdir(os.path.dirname(path))
    try:
        if not (data and _create_whole(path, data)):
            with open(path, "xb", buffering=0) as file:
                file.write(data)
    except FileExistsError:
        return False
    return True


def _create_whole(path: str, data: bytes) -> bool:
    """So that a kill leaves no claim without a name. False where there are no hard links."""
    partial = f"{path}.{os.urandom(4).hex()}"
    with open(partial, "wb", buffering=0) as file:
        file.write(data)
    try:
        os.link(partial, path)
    except FileExistsError:
        raise
    except OSError:
        return False
    finally:
        os.unlink(partial)
    return True


def shows(path: str) -> bool:
    """Whether the file is there. Listing a folder makes NFS forget that it lacked a name."""
    if os.path.lexists(path):
        return True
    folder = os.path.dirname(path)
    try:
        return shows(folder) and os.path.basename(path) in os.listdir(folder)
    except OSError:
        return False


def _wait_for(paths: list[str], seconds: float) -> str | None:
    """Returns a path that did not come."""
    deadline = time.monotonic() + seconds
    for path in paths:
        while not shows(path):
            if time.monotonic() > deadline:
                return path
            time.sleep(0.25)
    return None


def _needed(attempt: Attempt) -> list[str]:
    if "sources" in attempt.get("staging", ()):
        return []
    paths = [file[0] for file in (*attempt.get("reads", ()), *attempt.get("files", ()))]
    paths += [files.blob_path(attempt["call"]["blobs"], key) for key in files.blobs_read(attempt)]
    return [path for path in paths if path.startswith("/")]


def unseen(attempt: Attempt, seconds: float) -> str | None:
    """Why its files cannot be had here, after waiting so long for them."""
    missing = _wait_for(_needed(attempt), seconds)
    return missing and f'"{missing}" cannot be seen; it must be on a shared file system'


def signal_lag(attempt: Attempt, outcome: Outcome) -> float:
    """For how long after this outcome a signal to the node would show that it was the cause."""
    if outcome["status"] == "ok":
        return _SIGNAL_LAG if "trap" in attempt.get("script", "") else _BRIEF_LAG
    return _SIGNAL_LAG if outcome["status"] == "exit" else 0.0


def memory_kills() -> int:
    """How many processes the kernel has killed in our control group, for lack of memory."""
    try:
        with open("/proc/self/cgroup") as file:
            groups = dict(line.rstrip("\n").split(":", 2)[1:] for line in file)
        if "memory" in groups:
            path = f"/sys/fs/cgroup/memory{groups['memory']}/memory.oom_control"
        else:
            path = f"/sys/fs/cgroup{groups['']}/memory.events"
        with open(path) as file:
            return int(dict(map(str.split, file))["oom_kill"])
    except (OSError, KeyError, ValueError):
        return 0


def blame_memory(outcome: Outcome) -> None:
    outcome["status"] = "memory"
    outcome["message"] = "the kernel killed one of its processes for lack of memory"


class Node:
    """It must be made on the main thread of a process that has no other children."""

    def __init__(self, work: str, orders: dict[str, Any]) -> None:
        """`orders` has `grace` and `file_wait` in seconds, and may have `gpus` and `scratch`."""
        self._work, self._orders = work, orders
        self._terminated = False
        _signal.signal(_signal.SIGTERM, self._terminate)
        _signal.signal(_signal.SIGINT, self._terminate)

    def _terminate(self, signal: int, frame: object) -> None:
        self._terminated = True

    def run(self, attempt: Attempt, reach: _Reach | None = None) -> Outcome:
        """`reach` is for a worker whose pool is not in a folder that it can see."""
        scratch, base = f"{self._work}/job", ""
        problem = None
        if written := self._orders.get("scratch"):
            base = os.path.expandvars(written)
            scratch = f"{base}/batchyard-{attempt['key']}"
            if "$" in base or not os.path.isabs(base):
                problem = f'the setting scratch is "{base}", which is not an absolute path'
        if problem := unseen(attempt, self._orders["file_wait"]) or problem:
            message = f"on node {os.uname().nodename}, {problem}"
            return {"format": FORMAT, "key": attempt["key"], "status": "setup", "message": message}
        # The provider has chosen the GPUs: it names them, or it hides all others.
        if granted := os.environ.get("CUDA_VISIBLE_DEVICES"):
            attempt["devices"] = granted.split(",")
        elif gpus := self._orders.get("gpus"):
            attempt["devices"] = list(map(str, range(gpus)))
        # After an error here the runner meets the same, and makes an outcome of it.
        with contextlib.suppress(OSError):
            os.makedirs(scratch, mode=0o700 if written else 0o777)
        try:
            if "pull" in attempt:
                return self._pull(attempt, Folders(scratch, base), reach)
            return self._execute(attempt, Folders(scratch, base))
        finally:
            os.chdir("/")
            if os.path.isdir(scratch):
                files.remove(scratch)

    def _pull(self, attempt: Attempt, folders: Folders, reach: _Reach | None) -> Outcome:
        from .pulling.access import FolderAccess
        from .pulling.worker import Worker

        wait = self._orders["file_wait"]
        access = reach(attempt) if reach else FolderAccess(wait, attempt)
        grace = self._orders["grace"]
        return Worker(attempt, access, folders, grace, lambda: self._terminated).run()

    def _await_signal(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._terminated and time.monotonic() < deadline:
            time.sleep(0.01)

    def _execute(self, attempt: Attempt, folders: Folders) -> Outcome:
        kills = memory_kills()
        runner = Runner(folders, 0, 0, 1, self._orders["grace"], {})
        runner.queue.append(attempt)
        runner.start_what_fits()
        while runner.running:
            if self._terminated:
                runner.cancel([attempt["key"]], force=False, status="lost")
            runner.turn(60)
        runner.launcher.close()
        outcome: Outcome = next(r for r in runner.reports if "status" in r)  # type: ignore[assignment]
        if outcome["status"] == "exit" and memory_kills() > kills:
            blame_memory(outcome)
        self._await_signal(signal_lag(attempt, outcome))
        # Even a success is not believed: a job may catch TERM, and exit 0 with half an output.
        if self._terminated and outcome["status"] != "timeout":
            outcome.pop("exit_code", None)
            outcome["status"], outcome["message"] = "lost", "its node was told to stop it"
        return outcome


def attempt_in(lines: bytes, index: int, location: str) -> Attempt:
    attempt: Attempt = json.loads(lines.split(b"\n")[index % PER_FILE])
    if attempt["format"] > FORMAT:
        sys.exit(f'"{location}" was written by a newer batchyard than the one on this node')
    return attempt


def _read_attempt(folder: str, index: int, seconds: float) -> Attempt:
    path = f"{folder}/{attempts_name(index)}"
    _wait_for([path], seconds)
    with open(path, "rb") as file:
        return attempt_in(file.read(), index, path)


def main() -> None:
    """The arguments are the array's folder, the index, and the orders as JSON."""
    folder, index, orders = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
    attempt = _read_attempt(folder, index, orders["file_wait"])
    if not claim(f"{folder}/{claim_name(index)}"):
        os._exit(EXIT_CLAIMED)
    try:
        outcome = Node(f"{folder}/work-{index}", orders).run(attempt)
    except Dismissed:
        os._exit(0)
    files.write_whole(f"{folder}/{outcome_name(index)}", json.dumps(outcome).encode())
    os._exit(0 if outcome["status"] == "ok" else EXIT_RECORDED)
