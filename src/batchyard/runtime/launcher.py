"""Gives each attempt its process: a new shell, or an interpreter that may be warm."""

from __future__ import annotations

import marshal
import os
from _socket import socketpair

from . import script
from .child import Child, reserve_descriptors
from .interpreter import CHANNEL, frame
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
    def __init__(self, launcher: Launcher, likeness: _Likeness, child: Child, socket: int) -> None:
        self.likeness, self.child = likeness, child
        self.execution: Execution | None = None
        self.channel = Channel(launcher.loop, socket, self._receive, lambda: None)
        self._launcher = launcher

    def _receive(self, buffer: bytearray) -> None:
        if len(buffer) < 8 + int.from_bytes(buffer[:8], "big") or not self.execution:
            return
        reply = marshal.loads(buffer[8:])
        buffer.clear()
        if self.child.exited:
            reply["leaving"] = True
        if self.execution.replied(reply):
            self.execution = None
            self._launcher.idle.append(self)


class Launcher:
    def __init__(self, loop: Loop, inherited: dict[str, str], jobs: int) -> None:
        reserve_descriptors(jobs, CHANNEL)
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
        request = {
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
        ours, theirs = socketpair()
        try:
            inherits = {CHANNEL: theirs.fileno()}
            child = Child(self.loop, command, environment, variables["PWD"], inherits)
            interpreter = _Interpreter(self, likeness, child, ours.detach())
        finally:
            ours.close()
            theirs.close()
        self._interpreters[child.pid] = interpreter
        return interpreter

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
                execution = interpreter.execution
                if interpreter in self.idle:
                    self.idle.remove(interpreter)
                if not execution:
                    interpreter.child.close()
            if execution:
                execution.exited(status, usage)

    def close(self) -> None:
        """Dismiss the idle interpreters, and wait until they are gone."""
        from _signal import SIGKILL  # type: ignore[import-not-found]

        for pid in self._interpreters:
            os.killpg(pid, SIGKILL)
        while self._interpreters:
            os.waitpid(self._interpreters.popitem()[0], 0)
