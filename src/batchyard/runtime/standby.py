"""A bash that is started on a spare core before its script is known, so a chain need not wait.

It is a new process like any job's. It gets its folder, its variables and its script in one write.
"""

from __future__ import annotations

import os

from .child import Child
from .script import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .loop import Loop

ORDERS = 93
"""The descriptor that it reads."""
_LARGEST = 4096
"""Bytes that an empty pipe takes whole, so that half a script is never run."""


class Standby:
    def __init__(self, loop: Loop, command: list[str], environment: dict[bytes, bytes]) -> None:
        """`command` is that of an earlier job, `bash ... -c TEXT NAME`."""
        self._program, self._environment = command[:-2], environment
        theirs, self._orders = os.pipe()
        waiting = [*self._program, f'eval "$(</dev/fd/{ORDERS})"', command[-1]]
        try:
            self.child = Child(loop, waiting, environment, "/", {ORDERS: theirs})
        except OSError:
            os.close(self._orders)
            raise
        finally:
            os.close(theirs)

    def suits(self, command: list[str], environment: dict[bytes, bytes]) -> bool:
        return environment is self._environment and command[:-2] == self._program

    def begin(self, command: list[str], variables: dict[str, str]) -> bool:
        """Have it run `command`'s script. False if that cannot be made to look like a fresh start."""
        exports = " ".join([f"{name}={quote(value)}" for name, value in variables.items()])
        # A line break here would change the line numbers in the script's errors.
        if "\n" in exports:
            return False
        text = (
            f"exec {ORDERS}<&-; builtin cd {quote(variables['PWD'])} || exit; unset OLDPWD; "
            f"export {exports}; SECONDS=0; {command[-2]}"
        ).encode(errors="surrogateescape")
        if len(text) > _LARGEST:
            return False
        try:
            os.write(self._orders, text)
        except BrokenPipeError:
            return False
        os.close(self._orders)
        return True

    def dismiss(self) -> None:
        """With no script, it ends at once."""
        os.close(self._orders)
        self.child.close()
