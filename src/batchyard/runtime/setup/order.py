"""What a supervisor was told, and the few things that all of its parts do."""

from __future__ import annotations

import fcntl
import json
import os
import time
from contextlib import suppress
from hashlib import sha256

from ..base import files
from ..base.errors import FailAttempt
from ..python.interpreter import CHANNEL
from .redaction import Redactor
from .undo import Undo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import IO, Any

    from ..protocol.records import Attempt

_FAILURE_STANDS = 30.0


class Order:
    def __init__(self, attempt: Attempt, base: str, slot: str, private: str, grace: float) -> None:
        self.attempt, self.provisions = attempt, attempt["provisions"]
        self.base, self.slot, self.private, self.grace = base, slot, private, grace
        self.scratch = f"{slot}/scratch"
        self.box = f"{slot}/box"
        """For what the job is handed, and hands back."""
        self.undo = Undo(base, attempt["key"])
        self.secrets: list[bytes] = []

    def tell(self, **news: object) -> None:
        """Send news to the worker, if it still listens."""
        data = json.dumps(news).encode() + b"\n"
        with suppress(ConnectionError):
            while data:
                data = data[os.write(CHANNEL, data) :]

    def do_without(self, refusal: FailAttempt) -> None:
        """A secret or a mount cannot be had. That fails the attempt, but need not stop `debug`."""
        raise refusal from None

    def once(self, name: str, make: Callable[[], Any], shared: str = "") -> Any:
        """The value of `make`, which the first of this runner's attempts works out for all.

        A failure stands for a short while too, except for a job that tries again. `shared` is the
        path that `make` fills, if other runners may be after it as well.
        """
        note = f"{self.base}/once/{digest_of(name)}"
        lock = f"{shared or note}.lock"
        os.makedirs(os.path.dirname(lock), exist_ok=True)
        with open(lock, "ab") as file:
            # Where a file system has no locks, the work is repeated, and still comes out right.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            known = read_json(note) or {"until": 0}
            if "value" in known:
                return known["value"]
            job = self.attempt["job"]
            if time.time() > known["until"] or job in known["told"]:
                try:
                    known = {"value": make()}
                except FailAttempt as refusal:
                    message = Redactor(self.secrets).masked_text(refusal.message)
                    known = {"until": time.time() + _FAILURE_STANDS, "told": [], "message": message}
            known.get("told", []).append(job)
            files.write_whole(note, json.dumps(known).encode())
        if "value" in known:
            return known["value"]
        raise FailAttempt("setup", known["message"])


def digest_of(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:24]


def read_json(path: str) -> Any:
    """None if there is no such file."""
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except (FileNotFoundError, ValueError):
        return None


def last_words(text: str, lines: int = 3) -> str:
    return " ".join([line.strip() for line in text.splitlines() if line.strip()][-lines:])[-1500:]


def output_of(command: list[str], failing: str, timeout: float | None = None, **how: Any) -> str:
    """Run a program. If it fails, so does the attempt, with `failing` and the program's words."""
    from subprocess import TimeoutExpired, run
    from tempfile import TemporaryFile

    # Not pipes, which a daemon that it starts would keep open.
    with TemporaryFile() as out, TemporaryFile() as err:
        try:
            code = run(command, stdout=out, stderr=err, timeout=timeout, **how).returncode
        except (OSError, TimeoutExpired) as error:
            raise FailAttempt("setup", f"{failing}: {error}") from None
        stdout, stderr = text_of(out), text_of(err)
    if code:
        raise FailAttempt(
            "setup", f"{failing}: {last_words(stderr or stdout) or f'exit code {code}'}"
        )
    return stdout


def text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
