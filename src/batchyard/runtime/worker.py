"""The detached process that local attempts belong to. It goes on when its driver dies.

Its folder holds `reports`, a JSON line for each start and outcome; `alive`, which it keeps locked
and touches; and `cancel`, where a later driver appends its requests.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import json
import os
import sys
import time

from .attempt.folders import Folders
from .attempt.runner import Runner
from .base.loop import Channel, take_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MARKER = "BATCHYARD_WORKER"
ORPHANED = b'{"orphaned":true}\n'
"""After this line, an attempt with no report was never received."""
_HEARTBEAT = 5.0
_LONGEST_DELAY = 0.05
"""While attempts are lined up here, reports wait this long, so the driver takes many at once."""


def _take_over(inherited: int) -> int:
    """The same file on a low descriptor that jobs do not inherit."""
    descriptor = os.dup(inherited)
    os.close(inherited)
    return descriptor


class LocalWorker:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._folder, self._alive = orders["folder"], _take_over(orders["alive"])
        socket = _take_over(orders["socket"])
        self._outlives_driver = orders["outlives_driver"]
        self._runner = Runner(
            Folders(f"{self._folder}/work"), marker={MARKER: orders["name"]}, **orders["limits"]
        )
        self._driver = Channel(self._runner.loop, socket, self._receive, self._orphan)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._log = os.open(f"{self._folder}/reports", flags, 0o666)
        self._encode = json.JSONEncoder(
            separators=(",", ":"), check_circular=False, ensure_ascii=False
        ).encode
        self._unlogged = b""
        self._unsent: list[bytes] = []
        self._unsent_count = 0
        self._sent = self._beat = 0.0
        self._requests_read = 0
        self._terminated = False
        _signal.signal(_signal.SIGTERM, self._terminate)
        _signal.signal(_signal.SIGINT, _signal.SIG_IGN)
        _signal.signal(_signal.SIGHUP, _signal.SIG_IGN)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())

    def _terminate(self, signal: int, frame: object) -> None:
        self._terminated = True

    def _receive(self, buffer: bytearray) -> None:
        for line in take_lines(buffer):
            request = json.loads(line)
            if "submit" in request:
                self._runner.queue += request["submit"]
            elif "withdraw" in request:
                self._runner.drop(set(request["withdraw"]))
                self._sent = 0.0  # Somebody waits for the answer.
            else:
                self._runner.cancel(request["cancel"], request["force"])

    def _orphan(self) -> None:
        # What has not started is the next driver's to decide: the job may be edited by then.
        runner = self._runner
        runner.drop()
        if not self._outlives_driver:
            runner.cancel(list(runner.running), force=False)
        runner.reports += [
            {"key": key, "started": e.outcome["started"]} for key, e in runner.running.items()
        ]
        self._report(ORPHANED)

    def _read_requests(self) -> None:
        try:
            with open(f"{self._folder}/cancel", "rb") as file:
                file.seek(self._requests_read)
                requests = bytearray(file.read())
        except FileNotFoundError:
            return
        self._requests_read += requests.rfind(b"\n") + 1
        self._receive(requests)

    def _report(self, last: bytes = b"") -> None:
        reports = self._runner.reports
        # A file name that is not UTF-8 has no form in JSON.
        lines = "".join([self._encode(report) + "\n" for report in reports]).encode(
            errors="replace"
        )
        self._unsent_count += len(reports)
        reports.clear()
        self._unlogged += lines + last
        try:
            while self._unlogged:
                self._unlogged = self._unlogged[os.write(self._log, self._unlogged) :]
        except OSError:
            # The disk is full. A live driver still hears; the log is tried again at each report.
            pass
        self._unsent.append(lines)

    def _send(self, now: float) -> None:
        if self._unsent_count < len(self._runner.queue) and now < self._sent + _LONGEST_DELAY:
            return
        self._driver.send(b"".join(self._unsent))
        self._unsent.clear()
        self._sent, self._unsent_count = now, 0

    def run(self) -> None:
        runner = self._runner
        while self._driver.is_open or runner.running or runner.queue:
            if self._unsent:
                runner.turn(_LONGEST_DELAY)
            else:
                runner.turn(_HEARTBEAT if self._driver.is_open else 0.1)
            if self._terminated:
                runner.drop(status="lost")
                runner.cancel(list(runner.running), force=False, status="lost")
            if not self._driver.is_open:
                self._read_requests()
            runner.start_what_fits()
            if runner.reports or self._unlogged:
                self._report()
            now = time.monotonic()
            if self._unsent:
                self._send(now)
            if now > self._beat + _HEARTBEAT:
                self._beat = now
                os.utime(self._alive)
            if self._terminated and not runner.running:
                break
        runner.launcher.close()


def main() -> None:
    orders = json.loads(sys.argv[1])
    gc.freeze()
    LocalWorker(orders).run()
    os._exit(0)
