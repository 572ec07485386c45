"""Opens sessions with the system's `ssh`, all over one connection, so that a login asks once."""

from __future__ import annotations

import fcntl
import os
import re
import shlex
import shutil
import stat
import subprocess
import tempfile
from hashlib import sha256
from typing import IO, NamedTuple

from ..base.errors import AskForAccess, CallFailed

_SHARING = (
    *("-N", "-f", "-oControlMaster=auto", "-oControlPersist=10m", "-oConnectTimeout=30"),
    *("-oServerAliveInterval=15", "-oServerAliveCountMax=4"),
)
_PLAIN = ("-T", "-x", "-oRemoteCommand=none", "-oClearAllForwardings=yes")
_REFUSALS = {
    "Permission denied|Too many authentication failures": "it refused the login",
    "Host key verification failed": "its host key is not known, or has changed",
}


def last_words(file: IO[bytes]) -> str:
    file.seek(0)
    lines = file.read().decode(errors="replace").splitlines()
    return " ".join([line.strip() for line in lines if line.strip()][-2:])[-400:]


def _socket_folder() -> str:
    # Not $TMPDIR: a socket's path holds only about 100 bytes.
    folder = f"/tmp/batchyard-ssh-{os.geteuid()}"
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if status.st_uid != os.geteuid() or status.st_mode & 0o077 or not stat.S_ISDIR(status.st_mode):
        raise CallFailed(f'"{folder}" must be a folder that only you can use; remove it')
    return folder


class Login(NamedTuple):
    """How a host is logged in to."""

    host: str
    arguments: tuple[str, ...]
    folder: str
    """Where relative paths among the arguments start."""

    def _ssh(self, *options: str) -> list[str]:
        # Of two values for an option ssh takes the first, so the user's go first.
        return ["ssh", *self.arguments, *options, "--", self.host]

    def _is_shared(self, *options: str) -> bool:
        command = self._ssh(*options, "-O", "check")
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, cwd=self.folder
        )
        return not done.returncode

    def _share(self) -> list[str]:
        """The options that lead to an open connection. It may be one of the user's own."""
        if self._is_shared():
            return []
        name = f"{_socket_folder()}/{sha256(repr(self[:2]).encode()).hexdigest()[:8]}"
        ours = f"-oControlPath={name}%C"
        with open(f"{name}.lock", "wb") as lock, tempfile.TemporaryFile() as words:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._is_shared(ours):
                return [ours]
            # It may ask at the terminal, so it gets Ctrl-C too, which a jump host must survive.
            command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
            command += self._ssh(ours, *_SHARING, *_PLAIN)
            nothing = subprocess.DEVNULL
            if subprocess.call(
                command, stdin=nothing, stdout=nothing, stderr=words, cwd=self.folder
            ):
                raise self.failure(last_words(words))
        return [ours]

    def failure(self, words: str) -> CallFailed:
        advice = f"check that `{shlex.join(['ssh', *self.arguments, self.host])}` works"
        for pattern, cause in _REFUSALS.items():
            if re.search(pattern, words):
                return AskForAccess(f"cannot log in to {self.host}: {cause} ({words}); {advice}")
        return CallFailed(f"cannot reach {self.host} ({words or 'ssh said nothing'}); {advice}")

    def start(self, command: list[str], stderr: IO[bytes]) -> subprocess.Popen[bytes]:
        """Run a command there, with pipes for its stdin and stdout."""
        if not shutil.which("ssh"):
            raise CallFailed(f"cannot reach {self.host}: ssh is not on PATH")
        options = (*self._share(), "-oControlMaster=no", "-oBatchMode=yes", *_PLAIN)
        return subprocess.Popen(
            [*self._ssh(*options), f"exec {shlex.join(command)}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            cwd=self.folder,
            # After Ctrl-C, the driver needs it to cancel the jobs.
            start_new_session=True,
        )
