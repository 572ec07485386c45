"""Keeps the values of secrets out of an attempt's logs, its outcome and the files that are kept."""

from __future__ import annotations

import os
import stat
from binascii import a2b_base64
from contextlib import suppress
from hashlib import sha256

from ..base import files
from ..process.child import Logs
from ..protocol import SPEC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..protocol.records import Attempt, Outcome

MASK = b"***"
_SHORTEST = 4
"""Hiding anything shorter would garble a log, and protect nothing."""


class Redactor:
    """Masks each line of each value, also where it comes in pieces.

    >>> redactor = Redactor([b"hunter2"])
    >>> redactor.feed(b"it is hun") + redactor.feed(b"ter2!") + redactor.rest()
    b'it is ***!'
    """

    def __init__(self, values: Iterable[bytes]) -> None:
        lines = {line.strip() for value in values for line in value.splitlines()}
        self._words = sorted((w for w in lines if len(w) >= _SHORTEST), key=len, reverse=True)
        self._held = b""

    def masked(self, data: bytes) -> bytes:
        for word in self._words:
            data = data.replace(word, MASK)
        return data

    def masked_text(self, text: str) -> str:
        return self.masked(os.fsencode(text)).decode(errors="replace")

    def feed(self, data: bytes) -> bytes:
        """What can be let out so far."""
        if not self._words:
            return data
        data = self._held + data
        cut = max(len(data) - len(self._words[0]) + 1, data.rfind(b"\n") + 1, data.rfind(b"\r") + 1)
        for word in self._words:
            # A whole word that lies across the cut waits too.
            start = data.find(word, max(cut - len(word) + 1, 0), cut + len(word) - 1)
            cut = cut if start < 0 else start
        self._held = data[cut:]
        return self.masked(data[:cut])

    def rest(self) -> bytes:
        held, self._held = self._held, b""
        return self.masked(held)

    def occurs_in(self, path: str) -> bool:
        overlap, data = len(self._words[0]) if self._words else 0, b""
        with open(path, "rb") as file:
            while overlap and (chunk := file.read(1 << 20)):
                data = data[-overlap:] + chunk
                if any(word in data for word in self._words):
                    return True
        return False

    def scrub(self, path: str) -> None:
        """Replace the file, and never write to it: it may be a hard link to one of the user's."""
        try:
            status = os.lstat(path)
            if not (stat.S_ISREG(status.st_mode) and self.occurs_in(path)):
                return
            os.chmod(os.path.dirname(path), 0o700)
            with open(path, "rb") as old:
                os.unlink(path)
                with open(path, "xb") as new:
                    while chunk := old.read(1 << 20):
                        new.write(self.feed(chunk))
                    new.write(self.rest())
            os.chmod(path, stat.S_IMODE(status.st_mode))
        except OSError:
            return


class RedactedLogs(Logs):
    def __init__(self, folder: str, echo: bool = False) -> None:
        """With `echo` they go to our own streams too, which a provider keeps."""
        super().__init__(folder)
        self._echo = echo
        self._values: list[bytes] = []
        self._redactors: dict[str, Redactor] = {}

    def hide(self, values: Iterable[bytes]) -> None:
        if values := list(values):
            self._values = values
            self._redactors = {stream: Redactor(values) for stream in ("stdout", "stderr")}

    def write(self, stream: str, data: bytes) -> None:
        if data := self._redactors[stream].feed(data) if self._redactors else data:
            self._emit(stream, data)

    def _emit(self, stream: str, data: bytes) -> None:
        super().write(stream, data)
        with suppress(OSError):
            while self._echo and data:
                data = data[os.write(1 if stream == "stdout" else 2, data) :]

    def flush(self) -> None:
        for stream, redactor in self._redactors.items():
            if data := redactor.rest():
                self._emit(stream, data)

    def close(self) -> None:
        self.flush()
        super().close()

    def redact_result(self, attempt: Attempt, outcome: Outcome) -> None:
        """Keep what a call has returned or raised out of the outcome, if it holds a secret."""
        redactor = Redactor(self._values)

        def is_tainted(pickled: str) -> bool:
            return redactor.masked(data := a2b_base64(pickled)) != data

        if is_tainted(outcome.get("exception", "")):
            del outcome["exception"]
        if "result" in outcome and is_tainted(outcome["result"].get("data", "")):
            # A return value is the job's own work, like an output, but it stays out of the journal.
            data = a2b_base64(outcome.pop("result")["data"])
            digest = sha256(data).hexdigest()
            files.write_whole(files.blob_path(attempt["call"]["blobs"], digest), data)
            outcome["result"] = {"digest": digest}

    def redact_remains(self, attempt: Attempt, outcome: Outcome) -> None:
        """Once it is over, and before anybody has heard of `outcome`."""
        if not self._values:
            return
        redactor = Redactor(self._values)
        for field in ("message", "traceback"):
            if text := outcome.get(field):
                outcome[field] = redactor.masked_text(str(text))
        if "warnings" in outcome:
            outcome["warnings"] = list(map(redactor.masked_text, outcome["warnings"]))
        if outcome["status"] != "ok":
            for folder, _, names in os.walk(attempt["folder"]):
                for name in names:
                    # That file is from before any secret was read, and a mask would spoil it.
                    if (folder, name) != (attempt["folder"], SPEC):
                        redactor.scrub(f"{folder}/{name}")
