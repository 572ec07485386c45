"""Asks Slurm, from inside a job, what the job's own processes cannot show: its state and its steps."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import shutil
import subprocess
import sys
import time

from ..base.errors import FailAttempt
from ..process.script import package_home
from ..protocol import SLURM_JOB, SPOOL, SQUEUE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt, Outcome, Status

_PATIENCE, _PATIENCE_FOR_STEPS = 3.0, 60.0
_ENDING = ("COMPLETING", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "DEADLINE", "PENDING")
_OUT_OF_MEMORY = ("253", "0:125")
"""A step's exit code after a memory kill, as older and newer releases print it."""
_WAIT = """\
import os, sys
sys.path.append(sys.argv[1])
from batchyard.runtime.base.shared_folder import wait_for
if path := wait_for(os.fsdecode(sys.stdin.buffer.read()).split("\\0"), float(sys.argv[2])):
    print(f'on node {os.environ["SLURMD_NODENAME"]}, "{path}"', end="\\0")
"""


def _run(name: str, *arguments: str, patience: float, stdin: str = "") -> str:
    """What one of Slurm's commands prints. It is empty if there is no answer."""
    # The target's setup lines may have taken Slurm off PATH.
    path = f"{os.path.dirname(os.environ[SQUEUE])}:{os.environ.get('PATH', '')}"
    plain = {k: text for k, text in os.environ.items() if not k.startswith(("SQUEUE_", "SACCT_"))}
    command, given = [shutil.which(name, path=path) or name, *arguments], os.fsencode(stdin)
    try:
        done = subprocess.run(
            command, input=given, capture_output=True, timeout=patience, env=plain
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def await_on_all_nodes(paths: list[str], nodes: int, seconds: float) -> None:
    """Have every node wait for `paths`. Raises `FailAttempt` if one does not get them."""
    spread = (f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--mpi=none")
    step = (*spread, "--overlap", "--job-name=batchyard-wait", "--chdir=/", "--input=all")
    program = (sys.executable, "-I", "-S", "-c", _WAIT, package_home(), str(seconds))
    # If this step cannot run at all, the script's own srun says why.
    patience = seconds + _PATIENCE_FOR_STEPS
    printed = _run("srun", *step, *program, patience=patience, stdin="\0".join(paths))
    if found := re.search(r"on node [^\0]*(?=\0)", printed):
        raise FailAttempt("setup", f"{found[0]} cannot be seen; it must be on a shared file system")


def may_have_run_steps(attempt: Attempt, outcome: Outcome) -> bool:
    """Also through mpirun or another script: each step has a socket in slurmd's spool folder."""
    with contextlib.suppress(OSError, KeyError):
        if os.stat(os.environ[SPOOL]).st_mtime < outcome["started"]:
            return "srun" in attempt.get("script", "")
    return True


def logs_memory_kill(attempt: Attempt) -> bool:
    """Whether Slurm has reported a memory kill in one of this job's steps on the attempt's stderr."""
    report = rf"oom.kill event\S* in StepId={os.environ[SLURM_JOB]}\.\d".encode()
    with (
        contextlib.suppress(OSError, ValueError),
        open(f"{attempt['folder']}/stderr", "rb") as log,
        mmap.mmap(log.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        return re.search(report, text) is not None
    return False


def await_steps() -> None:
    """srun may exit before the controller has heard how its step ended."""
    job, deadline = os.environ[SLURM_JOB], time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        if not re.search(
            r"StepId=\S+\.\d", _run("scontrol", "show", "step", job, patience=_PATIENCE)
        ):
            return
        time.sleep(0.2)


def ask(is_patient: bool = False) -> tuple[Status | None, bool]:
    """How to report what ended while Slurm was ending this job, if it is; and whether a step of it
    was killed for memory. A controller that stays silent is taken to be down, and so ends no job.

    A signal need not reach us: during a preemption's grace time, only `srun`'s steps get one.
    """
    job, fields = os.environ[SLURM_JOB], "--Format=JobID:|,State:|,PreemptTime:|,DerivedEC:|"
    patience = _PATIENCE_FOR_STEPS if is_patient else _PATIENCE
    rows = _run("squeue", "--noheader", "--states=all", f"--jobs={job}", fields, patience=patience)
    # One element of an array has the array's own id, and gets the rows of all.
    if not (row := re.search(rf"^{job}\|(\w+)\|(.*?)\|(.*?)\|", rows, re.M)):
        return None, False
    state, preempted, worst_exit = row.groups()
    is_starved = worst_exit in _OUT_OF_MEMORY
    if not is_starved and worst_exit.strip("0:"):
        # A step that fails later replaces the memory kill's exit code.
        flags = ("--noheader", "--parsable2", f"--jobs={job}", "--format=JobIDRaw,State")
        steps = _run("sacct", *flags, patience=_PATIENCE)
        is_starved = bool(re.search(rf"^{job}\.\d+\|OUT_OF_MEMORY", steps, re.M))
    if state == "RUNNING" and any(map(str.isdigit, preempted)):
        return "preempted", is_starved
    return "lost" if state in _ENDING else None, is_starved
