"""A command on a real pseudo-terminal, which is its controlling one, as a user would have it."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time

from support import BATCHYARD

_LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, *arguments, rows=40):
        self._screen, line = pty.openpty()
        fcntl.ioctl(line, termios.TIOCSWINSZ, struct.pack("HHHH", rows, 300, 0, 0))
        environment = {n: v for n, v in os.environ.items() if n not in ("LINES", "COLUMNS")}
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", _LOGIN, *BATCHYARD, *arguments],
            stdin=line,
            env=environment | {"TERM": "dumb"},
        )
        os.close(line)
        self.shown = ""
        self._at = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()
        self.process.wait(120)

    def hang_up(self):
        if self._screen is not None:
            os.close(self._screen)
            self._screen = None

    def _read(self, deadline):
        ready = select.select([self._screen], [], [], max(deadline - time.monotonic(), 0))[0]
        assert ready, f"nothing more came after:\n{self.shown}"
        try:
            data = os.read(self._screen, 65536)
        except OSError:
            data = b""
        self.shown += data.decode(errors="replace").replace("\r", "")
        return bool(data)

    def expect(self, text):
        """Wait for `text`, and return what came between the last such wait and it."""
        deadline = time.monotonic() + 120
        while (found := self.shown.find(text, self._at)) < 0:
            assert self._read(deadline), f"it ended without {text!r}:\n{self.shown}"
        between, self._at = self.shown[self._at : found], found + len(text)
        return between

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def ask(self, line, prompt="(debug) $ "):
        """Enter a line, and return what it printed before the next prompt."""
        self.type(line + "\n")
        self.expect(line[-20:] + "\n")
        return self.expect(prompt)

    def finish(self, line=None):
        """The exit status, after a last `line`."""
        if line:
            self.type(line + "\n")
        deadline = time.monotonic() + 120
        while self._read(deadline):
            pass
        return self.process.wait(120)
