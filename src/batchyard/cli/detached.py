"""A command that goes on without its terminal, and how a later one attaches to it."""

import contextlib
import os
import select
import sys
import time
from collections.abc import Callable
from hashlib import sha256
from typing import NoReturn

import click

from batchyard.api.targets import open_state_folder
from batchyard.core.errors import BatchBusy, BatchyardError, explained
from batchyard.core.spec import STATE_FOLDER
from batchyard.journal.layout import Layout, folder_name
from batchyard.journal.lock import Lock, live_owner
from batchyard.journal.sharing import creating_for_group, require_access
from batchyard.runtime.base.files import remove, write_whole

from . import reader_may_leave

_PATIENCE = 3.0
"""Seconds to wait for the batch to be accepted, so that bad input is seen at once."""

Work = Callable[[], tuple[int, Callable[[], bytes]]]


class Detached:
    def __init__(self, root: str, title: str, identity: object) -> None:
        self._state = os.path.join(root, STATE_FOLDER)
        name = os.path.relpath(os.path.realpath(title), root)
        self._folder = f"{self._state}/.detached/{folder_name(name)}"
        self._title = title
        self._identity = identity
        self._starter: int | None = None

    def _token(self) -> str:
        return sha256(ascii(self._identity).encode()).hexdigest()

    def _read(self, name: str, start: int = 0) -> bytes:
        try:
            with open(f"{self._folder}/{name}", "rb") as file:
                file.seek(start)
                return file.read()
        except FileNotFoundError:
            return b""

    def is_running(self) -> bool:
        require_access(self._state)
        return live_owner(f"{self._folder}/lock") is not None

    def start(self, work: Work, as_json: bool) -> int:
        try:
            open_state_folder(os.path.dirname(self._state))
            click.get_current_context().with_resource(creating_for_group(self._state))
            os.makedirs(self._folder, exist_ok=True)
        except OSError as error:
            raise BatchyardError(f"cannot detach: {explained(error)}") from None
        news, self._starter = os.pipe()
        sys.stdout.flush()
        if not (pid := os.fork()):
            os.close(news)
            self._be_detached(work)
        os.close(self._starter)
        if select.select([news], [], [], _PATIENCE)[0] and not os.read(news, 1):
            os.waitpid(pid, 0)
            return self.attach(as_json)
        print(
            f"{self._title} goes on as process {pid}. Run the same command to follow it, "
            "or `batchyard cancel` to stop it.",
            file=sys.stderr,
        )
        if as_json:
            print(f'{{"jobs":[],"error":null,"pid":{pid}}}')
        return 0

    def _be_detached(self, work: Work) -> NoReturn:
        os.setsid()
        try:
            lock = Lock(f"{self._folder}/lock", self._title, self._token())
        except BatchBusy:
            os._exit(1)
        for name in ("status", "batch", "json"):
            remove(f"{self._folder}/{name}")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
            os.dup2(os.open(f"{self._folder}/{name}", flags, 0o666), descriptor)
        status, document = work()
        sys.stdout.flush()
        write_whole(f"{self._folder}/json", document())
        write_whole(f"{self._folder}/status", str(status).encode())
        lock.release()
        sys.exit(status)

    def announce(self, layout: Layout) -> None:
        """In the detached process: a batch has started."""
        place = f"{layout.root}\0{os.path.basename(layout.folder)}"
        write_whole(f"{self._folder}/batch", os.fsencode(place))
        if self._starter is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._starter, b"!")
            self._starter = None

    def attach(self, as_json: bool) -> int:
        """Follow it to its end, and return its exit status."""
        from batchyard.journal.reader import JournalReader
        from batchyard.ui import summaries
        from batchyard.ui.display import Display

        if owner := live_owner(f"{self._folder}/lock"):
            who = f"{self._title} is already being run by process {owner.pid} on {owner.host}"
            if owner.token != self._token():
                raise BatchBusy(
                    f"{who}, from another version of it or with other flags; "
                    "wait for it, or stop it with `batchyard cancel`"
                )
            print(f"{who}; attached. Ctrl-C leaves it running.", file=sys.stderr)
        shown, is_running, is_first = 0, True, True
        with Display(self._title) as display:
            while is_running:
                is_running = self.is_running()
                text = self._read("stderr", shown)
                text = text[: text.rfind(b"\n") + 1] if is_running else text
                shown += len(text)
                for line in text.decode(errors="replace").splitlines():
                    display.tell(line)
                if is_running and (place := self._read("batch")):
                    with JournalReader(Layout(*os.fsdecode(place).split("\0"))) as journal:
                        run = journal.last_run()
                    if run and not run.ended and run.tally.groups:
                        if display.is_terminal:
                            display.progress(run.tally)
                        elif is_first:
                            display.tell(summaries.of_progress(run.batch, run.tally))
                        is_first = False
                time.sleep(0.25 * is_running)
        with reader_may_leave():
            (sys.stderr if as_json else sys.stdout).buffer.write(self._read("stdout"))
            sys.stdout.buffer.write(self._read("json") if as_json else b"")
        if not (status := self._read("status")):
            raise BatchyardError("the detached driver has died; run the same command to go on")
        return int(status)
