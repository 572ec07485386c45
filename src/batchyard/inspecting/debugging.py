"""Runs a rebuilt attempt with the user's terminal in the job's place, and leaves nothing of it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from batchyard.journal.layout import Layout
from batchyard.journal.lock import Lock, live_owner
from batchyard.runtime.attempt.runner import inheritable
from batchyard.runtime.attempt.supervisor import surroundings
from batchyard.runtime.base import files
from batchyard.runtime.base.errors import FailAttempt
from batchyard.runtime.containers import calls, entry
from batchyard.runtime.containers.binds import Binds
from batchyard.runtime.containers.contained import Contained
from batchyard.runtime.process import script
from batchyard.runtime.process.trees import Table, Tree
from batchyard.runtime.python.interpreter import CHANNEL
from batchyard.runtime.setup import conda, mounts, requirements, secrets
from batchyard.runtime.setup.order import Order
from batchyard.runtime.setup.undo import undo_all

from . import prompt

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Attempt

_GRACE = 2.0
_GREETING = "/run/batchyard-greeting"


def _take_down(folder: str) -> None:
    undo_all(folder)
    tree = Tree(f"BATCHYARD_ATTEMPT={os.path.basename(folder)}", set())
    while not tree.end(Table(), _GRACE):
        time.sleep(0.03)
    files.remove(folder)


def _leave(number: int, frame: object) -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def own_folder(layout: Layout) -> Iterator[str]:
    """Its name serves as a key. Those of processes that were killed are cleared away first."""
    parent = f"{layout.workdir}/debug"
    os.makedirs(parent, exist_ok=True)
    for name in os.listdir(parent):
        if os.path.exists(mark := f"{parent}/{name}/alive") and not live_owner(mark):
            _take_down(f"{parent}/{name}")
    key = f"debug-{os.urandom(4).hex()}"
    os.mkdir(folder := f"{parent}/{key}")
    alive = Lock(f"{folder}/alive", "this folder", key)
    _on_ending(_leave)
    try:
        yield folder
    finally:
        _on_ending(signal.SIG_IGN)
        _take_down(folder)
        alive.release()


def _on_ending(handler: "signal._HANDLER") -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handler)


class _Order(Order):
    def __init__(self, attempt: "Attempt", warn: Callable[[str], None]) -> None:
        folder = attempt["folder"]
        super().__init__(attempt, folder, folder, f"{folder}/outputs", _GRACE)
        self._warn = warn

    def tell(self, **news: object) -> None:
        """There is no worker."""

    def do_without(self, refusal: FailAttempt) -> None:
        self._warn(f"{refusal.message}; going on without it")


class _Contained(Contained):
    def command(self, left: str) -> list[str]:
        """`left` is the folder of the attempt that failed."""
        order, engine = self._order, self._engine
        binds, packages = self.prepare()
        if os.path.isdir(left):
            binds.add(left)
        start = self._start(binds, packages)
        if engine.name != "apptainer" and sys.stdin.isatty():
            order.provisions["engine_args"] = [*order.provisions.get("engine_args", ()), "--tty"]
        name = f"batchyard-{order.attempt['key']}"
        if removal := engine.removal(name):
            order.undo.note("run", *removal)
        return engine.command(order.attempt, self._image, name, order.box, binds, start)

    def _start(self, binds: Binds, packages: str) -> list[str]:
        order, attempt, box = self._order, self._order.attempt, self._order.box
        variables = self._variables | script.own_variables(attempt, order.scratch)
        variables["TERM"] = os.environ.get("TERM", "dumb")
        first = requirements.search_paths(packages)
        if "call" in attempt:
            library = calls.pack(order, binds)
            command = calls.command(order, "python3", packages, library, debug=True)
        if "call" in attempt and "setup" not in attempt:
            start = entry.python_entry(box, command, variables, first, self._secrets)
        else:
            lines = (
                entry.call_lines(command, box) if "call" in attempt else prompt.shell_lines(order)
            )
            start = entry.shell_entry(order, lines, variables, first, self._secrets, attended=True)
        # The terminal has stdin, so the secrets come in a file, which is not in the workdir.
        greeting = f"{secrets.private_folder(order)}/greeting"
        files.write_whole(greeting, start.greeting)
        binds.add(_GREETING, greeting)
        return [*start.command, _GREETING]


def _bare(order: Order, hidden: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    attempt = order.attempt
    environment, packages = surroundings(order, inheritable(), hidden, mounts.attach(order, ""))
    if "call" in attempt:
        return calls.command(order, attempt["call"]["python"], packages, debug=True), environment
    files.write_whole(f"{order.box}/entry", os.fsencode(prompt.shell_lines(order)))
    return ["/bin/sh", f"{order.box}/entry"], environment


def attend(
    attempt: "Attempt", left: str, warn: Callable[[str], None], on_ready: Callable[[], None]
) -> int:
    """Returns the exit code of the shell or of pdb. Raises `FailAttempt` if it cannot start."""
    order = _Order(attempt, warn)
    os.makedirs(order.box)
    # An installer's container ends when this pipe does, as it would with its worker.
    os.dup2(os.pipe()[0], CHANNEL, inheritable=False)
    conda.finish(order)
    hidden, secret_files = secrets.deliver(order)
    if "image" in order.provisions:
        command = _Contained(order, hidden, secret_files).command(left)
        environment, cwd = None, order.slot
    else:
        command, environment = _bare(order, hidden)
        cwd = environment["PWD"]
    on_ready()
    _on_ending(_leave)
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda number, frame: None)  # They are meant for the prompt.
    process = subprocess.Popen(command, env=environment, cwd=cwd)
    try:
        return process.wait()
    finally:
        # An interactive shell ignores TERM.
        process.send_signal(signal.SIGHUP)
        try:
            process.wait(_GRACE)
        except subprocess.TimeoutExpired:
            process.kill()
