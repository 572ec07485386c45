"""Runs one attempt, or one pulling worker, on a machine that a provider has given it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import json
import os
import time

from . import protocol
from .attempt.folders import Folders
from .attempt.on_node import blame_memory, is_own_word, overrule, signal_lag, unseen
from .attempt.runner import Runner
from .base import files
from .process.memory import memory_kills
from .protocol import SQUEUE, arrays
from .protocol.pools import Dismissed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .base.workdir import Workdir
    from .pool.host import Host
    from .protocol.records import Attempt, Outcome, Status


def run_element(array: Workdir, index: int, run: Callable[[Attempt], Outcome]) -> int:
    """Claim an element of an array, `run` its attempt, and write the outcome.

    Returns the exit code for the provider. Raises `NewerFormat` or OSError.
    """
    name = arrays.attempts_name(index)
    # An array's folder is removed when none of its attempts can matter any more.
    if (lines := array.read(name)) is None:
        return arrays.EXIT_CLAIMED
    attempt = arrays.attempt_in(lines, index, f"{array.location}/{name}")
    if not array.claim(arrays.claim_name(index)):
        return arrays.EXIT_CLAIMED
    try:
        outcome = run(attempt)
    except Dismissed:
        return 0
    array.write(arrays.outcome_name(index), json.dumps(outcome).encode())
    return 0 if outcome["status"] == "ok" else arrays.EXIT_RECORDED


class NodeRunner:
    """Runs one attempt in the process that a provider starts and signals.

    It must be made on the main thread of a process that has no other children.
    """

    def __init__(self, work: str, orders: dict[str, Any], host: Host | None = None) -> None:
        """`orders` has `grace` and `file_wait` in seconds, and may have `gpus`, `scratch`,
        `unmasked` and `allocation`.
        """
        self._work, self._orders, self._host = work, orders, host
        self._terminated = False
        _signal.signal(_signal.SIGTERM, self._terminate)
        _signal.signal(_signal.SIGINT, self._terminate)

    def _terminate(self, signal: int, frame: object) -> None:
        self._terminated = True

    def run(self, attempt: Attempt) -> Outcome:
        scratch, base = f"{self._work}/job", ""
        problem = None
        written = self._orders.get("scratch")
        if (allocation := self._orders.get("allocation")) and "pull" not in attempt:
            attempt["allocation"] = allocation
            if allocation[0] > 1:
                written = None  # The other nodes could not see this one's disk.
                attempt["file_wait"] = self._orders["file_wait"]
        if written:
            base = os.path.expandvars(written)
            scratch = f"{base}/batchyard-{attempt['key']}"
            if "$" in base or not os.path.isabs(base):
                problem = f'the setting scratch is "{base}", which is not an absolute path'
        if problem := unseen(attempt, self._orders["file_wait"]) or problem:
            message = f"on node {os.uname().nodename}, {problem}"
            return protocol.outcome(attempt["key"], "setup", message)
        # The provider has chosen the GPUs: it names them, or it hides all others.
        if granted := os.environ.get("CUDA_VISIBLE_DEVICES"):
            attempt["devices"] = granted.split(",")
        elif gpus := self._orders.get("gpus"):
            attempt["devices"] = list(map(str, range(gpus)))
        if "unmasked" in self._orders:
            attempt["unmasked"] = True
        # After an error here the runner meets the same, and makes an outcome of it.
        with contextlib.suppress(OSError):
            os.makedirs(scratch, mode=0o700 if written else 0o777)
        try:
            if "pull" in attempt:
                return self._pull(attempt, Folders(scratch, base))
            return self._execute(attempt, Folders(scratch, base))
        finally:
            os.chdir("/")
            if os.path.isdir(scratch):
                files.remove(scratch)

    def _pull(self, attempt: Attempt, folders: Folders) -> Outcome:
        from .pool.host import Host
        from .pool.worker import PoolWorker

        host, grace = self._host or Host(self._orders["file_wait"]), self._orders["grace"]
        return PoolWorker(attempt, host, folders, grace, lambda: self._terminated).run()

    def _ask_slurm(self, attempt: Attempt, outcome: Outcome) -> Status | None:
        """Blames memory for a step's memory kill. Returns how Slurm is ending the job, if it is."""
        if self._terminated or not (os.environ.get(SQUEUE) and is_own_word(outcome)):
            return None
        from .attempt import slurm_job

        if has_steps := slurm_job.may_have_run_steps(attempt, outcome):
            slurm_job.await_steps()
        ending, is_starved = slurm_job.ask(is_patient=has_steps)
        if is_starved or (has_steps and slurm_job.logs_memory_kill(attempt)):
            blame_memory(outcome)
        return ending

    def _await_signal(self, deadline: float) -> None:
        while not self._terminated and time.monotonic() < deadline:
            time.sleep(0.01)

    def _verdict(self, attempt: Attempt, outcome: Outcome) -> Status | None:
        """Even a success is not believed: a job may catch TERM, and exit 0 with half an output."""
        deadline = time.monotonic() + signal_lag(attempt, outcome)
        verdict = self._ask_slurm(attempt, outcome)
        self._await_signal(deadline)
        return verdict or ("lost" if self._terminated else None)

    def _execute(self, attempt: Attempt, folders: Folders) -> Outcome:
        kills = memory_kills()
        runner = Runner(folders, 0, 0, 1, self._orders["grace"], {})
        runner.meter.use_control_group()
        runner.queue.append(attempt)
        runner.start_what_fits()
        is_judged, verdict = False, None
        while runner.running:
            # Now, as an allocation that ends during the hashing says nothing about the job.
            if not is_judged and (execution := runner.running[attempt["key"]]).is_only_hashing:
                is_judged, verdict = True, self._verdict(attempt, execution.outcome)
                if "verbose" in attempt:
                    execution.log("its job is over, and the hashing goes on")
            if self._terminated:
                runner.cancel([attempt["key"]], force=False, status="lost")
            runner.turn(60)
        runner.launcher.close()
        outcome: Outcome = next(r for r in runner.reports if "status" in r)  # type: ignore[assignment]
        # A script may exit 0 after the kernel has killed one of its children.
        if is_own_word(outcome) and memory_kills() > kills:
            blame_memory(outcome)
        verdict = verdict if is_judged else self._verdict(attempt, outcome)
        if verdict and outcome["status"] != "timeout":
            outcome.pop("exit_code", None)
            if verdict == "preempted":
                overrule(outcome, verdict, "Slurm preempted it")
            else:
                overrule(outcome, "lost", "its node was told to stop it")
        return outcome
