"""A bash that forks for one quick script after another, as starting bash costs more than they do.

It serves only a script that cannot tell. While it does, it is that job's process group. After a
failure, a slow job or one that left a process behind, it ends as the job's own bash would have.
"""

from __future__ import annotations

import os
import re
import sys
import time
from _socket import socketpair

from .child import LIFELINE, Child
from .loop import Channel
from .script import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .execution import Execution
    from .loop import Loop

ORDERS = 93
"""The descriptor of its socket."""
QUICK = 0.02
"""Seconds. For a job that takes longer, a new bash is cheap enough, and its memory is measured."""
# What shows a subshell for what it is, or runs shell code that we cannot see.
_TELLING = re.compile(
    r"\$\{?\$|\$\{!|BASH|PPID|SHLVL|OLDPWD|FUNCNAME|\$\{?_\b|(?:^|[\s;&|({])\.\s"
    r"|\b(?:source|eval|trap|kill|times|caller|break|continue|return|declare|typeset|compgen)\b"
    r"|set \+|\\\n+\Z"
)
# An error in one of these ends a subshell, where a bash of its own goes on with the next line.
_COMPUTING = re.compile(r"\$\(\(|\$\[|\$\{\w+:[^-=?+]|\w\[")


def is_possible(inherited: dict[str, str]) -> bool:
    """It reaches our descriptors through /proc, and must bring no shell code from elsewhere."""
    if sys.platform != "linux" or any(name.startswith("BASH_") for name in inherited):
        return False
    return os.path.isdir("/proc/self/fd") and os.stat("/proc/self/fd").st_uid == os.geteuid()


def can_serve(text: str, variables: dict[str, str]) -> bool:
    if not text.startswith("set -e") or ("\n" in text and _COMPUTING.search(text)):
        return False
    # A line break in a value would change the line numbers in the script's errors.
    return not _TELLING.search(text) and "\n" not in "".join(variables.values())


def _unnamed_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("script")
    # Some builds of Python, such as conda's, lack that.
    from tempfile import TemporaryFile

    with TemporaryFile() as file:
        return os.dup(file.fileno())


class Nursery:
    def __init__(
        self,
        loop: Loop,
        command: list[str],
        environment: dict[bytes, bytes],
        on_idle: Callable[[Nursery], None],
    ) -> None:
        """`command` is that of its first job, `bash ... -c TEXT NAME`."""
        self.environment = environment
        self._on_idle = on_idle
        self._execution: Execution | None = None
        self._text = _unnamed_file()
        ours, theirs = socketpair()
        folder = f"/proc/{os.readlink('/proc/self')}/fd"
        serving = (
            f"exec 9>&2 2>/dev/null; while read -r -u {ORDERS}; do "
            f'(REPLY=$(<{folder}/{self._text}) || exit; eval "$REPLY") '
            f"2>&9 9>&- {ORDERS}<&- {LIFELINE}>{folder}/$REPLY; "
            f"REPLY=$?; [[ $REPLY = 0 ]] || exit $REPLY; echo >&{ORDERS}; done; exit 0"
        )
        try:
            waiting = [*command[:-2], serving, command[-1]]
            self.child = Child(loop, waiting, environment, "/", {ORDERS: theirs.fileno()})
            self._channel = Channel(loop, ours.detach(), self._receive, lambda: None)
        except OSError:
            os.close(self._text)
            raise
        finally:
            ours.close()
            theirs.close()

    def begin(self, execution: Execution, text: str, variables: dict[str, str]) -> None:
        exports = " ".join([f"{name}={quote(value)}" for name, value in variables.items()])
        data = (
            f"cd {quote(variables['PWD'])} || exit; unset OLDPWD REPLY; "
            f"export {exports}; SECONDS=0; {text}"
        ).encode(errors="surrogateescape")
        os.pwrite(self._text, data, 0)
        os.ftruncate(self._text, len(data))
        self._channel.send(b"%d\n" % self.child.renew_lifeline())
        self._execution = execution

    @property
    def owes_an_answer(self) -> bool:
        return self._execution is not None

    def _receive(self, buffer: bytearray) -> None:
        buffer.clear()
        execution, self._execution = self._execution, None
        assert execution
        is_quick = time.monotonic() - execution.began < QUICK
        if is_quick and not self.child.is_lifeline_held() and execution.replied({}):
            self._on_idle(self)
        else:
            self.dismiss()

    def dismiss(self) -> None:
        """It then ends by itself."""
        self._channel.close()

    def close(self) -> None:
        self.dismiss()
        os.close(self._text)
