"""Gives each attempt its process: a new shell, or an interpreter that may be warm."""

from __future__ import annotations

import marshal
import os
from _socket import socketpair
from collections import deque

from . import script
from .child import Child, reserve_descriptors
from .convoy import LONGEST, REPLIES, TICKETS, Convoy, board, frame
from .interpreter import CHANNEL
from .loop import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .execution import Execution
    from .formats import Attempt
    from .loop import Loop

_Likeness = tuple[object, ...]


def _encoded(variables: dict[str, str]) -> dict[bytes, bytes]:
    return {
        name.encode(errors="surrogateescape"): text.encode(errors="surrogateescape")
        for name, text in variables.items()
    }


def _likeness(attempt: Attempt) -> _Likeness:
    """Equal for attempts whose `script.surroundings` are."""
    devices, env = attempt.get("devices", ()), attempt.get("env", {})
    return (attempt["cpu"], attempt.get("memory"), "checkpoint" in attempt, *devices, *env.items())


class _Interpreter:
    def __init__(
        self, launcher: Launcher, likeness: _Likeness, child: Child, socket: int, convoy: Convoy
    ) -> None:
        self.likeness, self.child, self.convoy = likeness, child, convoy
        self.execution: Execution | None = None
        self.channel = Channel(launcher.loop, socket, self._receive, lambda: None)
        self.stride = 1
        """How many followers to try next time: more after a convoy that got through."""
        self._launcher = launcher
        child.before_copy = self.catch_up

    def catch_up(self) -> None:
        """Take in the calls of its convoy that are over."""
        if self.convoy.followers and self.execution:
            for reply in self.convoy.replies():
                self.execution.advance(reply, self.convoy.followers.popleft())

    def recall(self) -> None:
        """Put what it has not begun back in the queue."""
        if self.convoy.followers:
            if recalled := self.convoy.recall():
                self.stride = 1
                self._launcher.queue.extendleft(reversed(recalled))
            self.catch_up()

    def _receive(self, buffer: bytearray) -> None:
        if len(buffer) < 8 + int.from_bytes(buffer[:8], "big") or not self.execution:
            return
        reply = marshal.loads(buffer[8:])
        buffer.clear()
        self.recall()
        if self.child.exited:
            reply["leaving"] = True
        if self.execution.replied(reply):
            self.execution = None
            self._launcher.idle.append(self)


class Launcher:
    def __init__(
        self, loop: Loop, queue: deque[Attempt], inherited: dict[str, str], jobs: int
    ) -> None:
        """Calls at the front of `queue` may be taken along with one that is launched."""
        self.queue = queue
        reserve_descriptors(jobs, CHANNEL, TICKETS, REPLIES)
        self.loop = loop
        self.idle: list[_Interpreter] = []
        self._inherited = inherited
        self._surroundings: dict[_Likeness, dict[bytes, bytes]] = {}
        self._programs: dict[tuple[str, str], str] = {}
        self._shells: dict[int, Execution] = {}
        self._interpreters: dict[int, _Interpreter] = {}

    def launch(self, execution: Execution) -> Child:
        attempt, slot = execution.attempt, execution.slot
        likeness = _likeness(attempt)
        if likeness not in self._surroundings:
            if len(self._surroundings) > 64:
                self._surroundings.clear()
            self._surroundings[likeness] = _encoded(script.surroundings(attempt, self._inherited))
        variables = script.own_variables(attempt, f"{slot}/scratch")
        if "call" in attempt:
            return self._call(execution, likeness, variables)
        command, exported = script.shell_command(attempt, execution.private, slot)
        command[0] = self._find(command[0], attempt)
        environment = self._surroundings[likeness] | _encoded(variables | exported)
        child = Child(self.loop, command, environment, variables["PWD"])
        self._shells[child.pid] = execution
        return child

    def spawn(self, execution: Execution, command: list[str], inherits: dict[int, int]) -> Child:
        """Start a process that sees to the attempt's surroundings itself."""
        environment = _encoded(self._inherited | script.names(execution.attempt))
        child = Child(self.loop, command, environment, execution.slot, inherits)
        self._shells[child.pid] = execution
        return child

    def _find(self, program: str, attempt: Attempt) -> str:
        if "/" in program:
            return program
        extra = attempt.get("env", {}).get("PATH", "")
        if (program, extra) not in self._programs:
            for folder in extra.split(":") + os.get_exec_path(self._inherited):
                if os.path.isabs(folder) and os.access(f"{folder}/{program}", os.X_OK):
                    self._programs[program, extra] = f"{folder}/{program}"
                    break
            else:
                raise ValueError(f'its shell "{program}" is not on PATH')
        return self._programs[program, extra]

    def _call(self, execution: Execution, likeness: _Likeness, variables: dict[str, str]) -> Child:
        attempt = execution.attempt
        # Setup lines belong to one job, and so does the process that they prepare.
        alone = "setup" in attempt
        interpreter = None if alone else self._take_idle(likeness)
        if interpreter is None:
            interpreter = self._start_interpreter(execution, likeness, variables, alone)
        interpreter.execution = execution
        # Half at most, so that the other interpreters get their share.
        followers = board(attempt, self.queue, min(interpreter.stride, len(self.queue) // 2))
        if followers:
            interpreter.convoy.issue(followers)
            interpreter.stride = min(2 * interpreter.stride, LONGEST)
        request = {
            "followers": [(_encoded(script.names(other)), other["call"]) for other in followers],
            "call": attempt["call"],
            "variables": {} if alone else _encoded(variables),
            "cwd": "" if alone else variables["PWD"],
            "paths": script.file_values(attempt, execution.private),
            "private": execution.private,
            "last": alone,
        }
        interpreter.channel.send(frame(request))
        return interpreter.child

    def _take_idle(self, likeness: _Likeness) -> _Interpreter | None:
        for index in range(len(self.idle) - 1, -1, -1):
            if self.idle[index].likeness == likeness:
                return self.idle.pop(index)
        if len(self.idle) > 2:
            self.idle.pop(0).channel.close()
        return None

    def _start_interpreter(
        self, execution: Execution, likeness: _Likeness, variables: dict[str, str], alone: bool
    ) -> _Interpreter:
        command = script.python_command(execution.attempt, execution.slot)
        command[0] = self._find(command[0], execution.attempt)
        # A shared interpreter must not bear the marker of its first attempt for life.
        environment = self._surroundings[likeness] | (_encoded(variables) if alone else {})
        (ours, theirs), convoy = socketpair(), Convoy()
        try:
            inherits = {CHANNEL: theirs.fileno(), **convoy.inherited}
            child = Child(self.loop, command, environment, variables["PWD"], inherits)
            interpreter = _Interpreter(self, likeness, child, ours.detach(), convoy)
        except BaseException:
            convoy.close()
            raise
        finally:
            ours.close()
            theirs.close()
        self._interpreters[child.pid] = interpreter
        return interpreter

    def convoys(self) -> list[_Interpreter]:
        return [each for each in self._interpreters.values() if each.convoy.followers]

    def reap(self) -> None:
        """Tell each execution whose process has ended."""
        while self._shells or self._interpreters:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
            if not pid:
                return
            execution = self._shells.pop(pid, None)
            if interpreter := self._interpreters.pop(pid, None):
                interpreter.child.exited = True
                while interpreter.channel.is_open and interpreter.channel.pump():
                    pass
                interpreter.channel.close()
                interpreter.recall()
                # One may be left that it had claimed, but died before it began.
                self.queue.extendleft(interpreter.convoy.followers)
                interpreter.convoy.followers.clear()
                interpreter.convoy.close()
                execution = interpreter.execution
                if interpreter in self.idle:
                    self.idle.remove(interpreter)
                if not execution:
                    interpreter.child.close()
            if execution:
                execution.exited(status, usage)

    def close(self) -> None:
        """End the processes that wait for more work, and wait until they are gone."""
        from _signal import SIGKILL  # type: ignore[import-not-found]

        for pid in self._interpreters:
            os.killpg(pid, SIGKILL)
        for pid in self._interpreters:
            os.waitpid(pid, 0)
