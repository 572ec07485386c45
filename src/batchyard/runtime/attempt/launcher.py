"""Gives each attempt its process: a new shell, or an interpreter that is new, forked or warm."""

from __future__ import annotations

import contextlib
import marshal
import os
from _socket import socketpair
from collections import deque
from functools import partial

from ..base.loop import Channel
from ..process import script
from ..process.child import Child, reserve_descriptors, spawn
from ..protocol import needs_supervisor
from ..python.call_batch import LONGEST, REPLIES, TICKETS, CallBatch, board, frame
from ..python.forks import ForkServers
from ..python.interpreter import CHANNEL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from resource import struct_rusage

    from ..base.loop import Loop
    from ..protocol.records import Attempt
    from ..python.forks import Server
    from .run import Run

_Likeness = tuple[object, ...]


def _encoded(variables: dict[str, str]) -> dict[bytes, bytes]:
    return {
        name.encode(errors="surrogateescape"): text.encode(errors="surrogateescape")
        for name, text in variables.items()
    }


def _likeness(attempt: Attempt) -> _Likeness:
    """Equal for attempts whose `script.surroundings` are."""
    devices, env = attempt.get("devices", ()), attempt.get("env", {})
    size = (attempt["cpu"], attempt.get("ranks"), attempt.get("memory"))
    return (size, "checkpoint" in attempt, "script" in attempt, *devices, *env.items())


class _Interpreter:
    def __init__(
        self, launcher: Launcher, likeness: _Likeness, child: Child, socket: int, batch: CallBatch
    ) -> None:
        self.likeness, self.child, self.batch = likeness, child, batch
        self.run: Run | None = None
        self.channel = Channel(launcher.loop, socket, self._receive, lambda: None)
        self.stride = 1
        """How many followers to try next time: more after a call batch that got through."""
        self._launcher = launcher
        child.before_copy = self.catch_up

    def catch_up(self) -> None:
        """Take in the calls of its call batch that are over."""
        if self.batch.followers and self.run:
            for reply in self.batch.replies():
                self.run.advance(reply, self.batch.followers.popleft())

    def recall(self) -> None:
        """Put what it has not begun back in the queue."""
        if self.batch.followers:
            if recalled := self.batch.recall():
                self.stride = 1
                self._launcher.queue.extendleft(reversed(recalled))
            self.catch_up()

    def _receive(self, buffer: bytearray) -> None:
        if len(buffer) < 8 + int.from_bytes(buffer[:8], "big") or not self.run:
            return
        reply = marshal.loads(buffer[8:])
        buffer.clear()
        self.recall()
        if "unforkable" in reply:
            self._launcher.servers.rule_out(self.run.attempt)
            self.run.stop("lost", reply["unforkable"], force=True)
            return
        if "imported" in reply:
            self._launcher.servers.learn(self.run.attempt, *reply.pop("imported"))
        if self.child.exited:
            reply["leaving"] = True
        if self.run.replied(reply):
            self.run = None
            self._launcher.idle.append(self)


class Launcher:
    def __init__(self, loop: Loop, queue: deque[Attempt], inherited: dict[str, str]) -> None:
        """Calls at the front of `queue` may be taken along with one that is launched."""
        self.queue = queue
        reserve_descriptors(CHANNEL, TICKETS, REPLIES)
        self.loop = loop
        self.idle: list[_Interpreter] = []
        self.servers = ForkServers(loop, self._ended)
        self._inherited = inherited
        self._surroundings: dict[_Likeness, dict[bytes, bytes]] = {}
        self._programs: dict[tuple[str, str], str] = {}
        self._shells: dict[int, Run] = {}
        self._interpreters: dict[int, _Interpreter] = {}

    def _surroundings_of(self, attempt: Attempt) -> dict[bytes, bytes]:
        likeness = _likeness(attempt)
        if likeness not in self._surroundings:
            if len(self._surroundings) > 64:
                self._surroundings.clear()
            self._surroundings[likeness] = _encoded(script.surroundings(attempt, self._inherited))
        return self._surroundings[likeness]

    def is_ready_for(self, attempt: Attempt) -> bool:
        """False while its fork server starts or imports. The loop is woken when that is done."""
        if "isolate" not in attempt or needs_supervisor(attempt):
            return True
        return self.servers.prepare(attempt, self._surroundings_of(attempt))

    def launch(self, run: Run) -> Child:
        attempt, slot = run.attempt, run.slot
        variables = script.own_variables(attempt, f"{slot}/scratch")
        if "call" in attempt:
            return self._call(run, variables)
        command, exported = script.shell_command(attempt, run.private, slot)
        command[0] = self._find(command[0], attempt)
        environment = self._surroundings_of(attempt) | _encoded(variables | exported)
        child = Child(self.loop, partial(spawn, command, environment, variables["PWD"]))
        self._shells[child.pid] = run
        return child

    def spawn(self, run: Run, command: list[str], inherits: dict[int, int]) -> Child:
        """Start a process that sees to the attempt's surroundings itself."""
        environment = _encoded(self._inherited | script.names(run.attempt))
        child = Child(self.loop, partial(spawn, command, environment, run.slot), inherits)
        self._shells[child.pid] = run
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

    def _call(self, run: Run, variables: dict[str, str]) -> Child:
        attempt = run.attempt
        # Setup lines belong to one job, and so does the process that they prepare.
        is_prepared = "setup" in attempt
        alone = is_prepared or "isolate" in attempt
        interpreter = None if alone else self._take_idle(_likeness(attempt))
        if "isolate" in attempt and (server := self.servers.server_for(attempt)):
            # A server serves jobs with any amount of memory.
            if memory := self._surroundings_of(attempt).get(b"BATCHYARD_MEMORY_MIB"):
                variables["BATCHYARD_MEMORY_MIB"] = memory.decode()
            with contextlib.suppress(ChildProcessError):
                interpreter = self._start_interpreter(run, variables, alone, server)
        if interpreter is None:
            interpreter = self._start_interpreter(run, variables, alone)
        interpreter.run = run
        # Half at most, so that the other interpreters get their share.
        followers = board(attempt, self.queue, min(interpreter.stride, len(self.queue) // 2))
        if followers:
            interpreter.batch.issue(followers)
            interpreter.stride = min(2 * interpreter.stride, LONGEST)
        request = {
            "followers": [(_encoded(script.names(other)), other["call"]) for other in followers],
            "call": attempt["call"],
            "variables": {} if is_prepared else _encoded(variables),
            "cwd": "" if is_prepared else variables["PWD"],
            "paths": script.file_values(attempt, run.private),
            "private": run.private,
            "last": alone,
            "isolate": "isolate" in attempt,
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
        self,
        run: Run,
        variables: dict[str, str],
        alone: bool,
        server: Server | None = None,
    ) -> _Interpreter:
        attempt = run.attempt
        if server:
            start = partial(server.fork, attempt["key"])
        else:
            command = script.python_command(attempt, run.slot)
            command[0] = self._find(command[0], attempt)
            # A shared interpreter must not bear the marker of its first attempt for life.
            environment = self._surroundings_of(attempt) | (_encoded(variables) if alone else {})
            start = partial(spawn, command, environment, variables["PWD"])
        batch, (ours, theirs) = CallBatch(), socketpair()
        try:
            if not alone:
                batch.open()
            child = Child(self.loop, start, {CHANNEL: theirs.fileno(), **batch.inherited})
        except BaseException:
            batch.close()
            ours.close()
            raise
        finally:
            theirs.close()
        interpreter = _Interpreter(self, _likeness(attempt), child, ours.detach(), batch)
        self._interpreters[child.pid] = interpreter
        return interpreter

    def with_batches(self) -> list[_Interpreter]:
        return [each for each in self._interpreters.values() if each.batch.followers]

    def reap(self) -> None:
        """Tell each run whose process has ended."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if server := self.servers.processes.pop(pid, None):
                server.child.exited = True
            else:
                self._ended(pid, status, usage)

    def _ended(self, pid: int, status: int | None, usage: struct_rusage) -> None:
        """A fork has no `status` if its server died, and may then still be running."""
        run = self._shells.pop(pid, None)
        if interpreter := self._interpreters.pop(pid, None):
            interpreter.child.exited = True
            while interpreter.channel.is_open and interpreter.channel.pump():
                pass
            interpreter.channel.close()
            interpreter.recall()
            # One may be left that it had claimed, but died before it began.
            self.queue.extendleft(interpreter.batch.followers)
            interpreter.batch.followers.clear()
            interpreter.batch.close()
            run = interpreter.run
            if interpreter in self.idle:
                self.idle.remove(interpreter)
            if not run:
                interpreter.child.close()
        if run:
            if status is None:
                run.stop("lost", "the process that it was forked from has ended")
            run.exited(status or 0, usage)

    def close(self) -> None:
        """End the processes that wait for more work, and wait until they are gone."""
        from _signal import SIGKILL  # type: ignore[import-not-found]

        for pid in self._interpreters:
            # A fork is not our child.
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.killpg(pid, SIGKILL)
                os.waitpid(pid, 0)
        self.servers.close()
