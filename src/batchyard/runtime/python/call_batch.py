"""Lets an interpreter go through several quick calls without waking the worker for each.

The calls behind the first are sent along with it, and a ticket for each is put in a pipe. The
interpreter must take a ticket before it goes on, and the worker can take the rest back at any
time, so a call is never stuck behind a slow one and never runs twice. Replies go to a second pipe,
which the worker reads when it is awake anyway. The interpreter goes on only if the call left
nothing in its scratch folder or its output pipes, so every byte is still one job's.
"""

from __future__ import annotations

import marshal
import os
import sys
from collections import deque
from fcntl import ioctl
from termios import FIONREAD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..protocol.records import Attempt

TICKETS, REPLIES = 94, 95
"""The interpreter's descriptors."""
LONGEST = 32
_LARGEST_REPLY = 1024
"""So that all replies of a call batch fit in the pipe."""
_PLAIN = frozenset({"format", "key", "job", "folder", "call", "cpu", "memory", "env"})


def frame(message: dict[str, Any]) -> bytes:
    body = marshal.dumps(message, 4)
    return len(body).to_bytes(8, "big") + body


def board(leader: Attempt, queue: deque[Attempt], most: int) -> list[Attempt]:
    """Take from the front of `queue` the calls that can follow `leader`."""
    followers: list[Attempt] = []
    # Only Linux tells a pipe's writer how much is still unread.
    if sys.platform == "linux" and _PLAIN.issuperset(leader):
        cpu, memory, env = leader["cpu"], leader.get("memory"), leader.get("env")
        while queue and len(followers) < most:
            other = queue[0]
            if "call" not in other or not _PLAIN.issuperset(other):
                break
            if other["cpu"] != cpu or other.get("memory") != memory or other.get("env") != env:
                break
            followers.append(queue.popleft())
    return followers


class CallBatch:
    """The worker's end."""

    def __init__(self) -> None:
        self.followers: deque[Attempt] = deque()
        self.inherited: dict[int, int] = {}
        """The interpreter's descriptors, once it is open."""

    def open(self) -> None:
        """Only an interpreter that may get followers needs this."""
        self._tickets, self._issue = os.pipe()
        try:
            self._replies, self._reply_end = os.pipe()
        except OSError:
            os.close(self._tickets)
            os.close(self._issue)
            raise
        os.set_blocking(self._tickets, False)
        os.set_blocking(self._replies, False)
        self.inherited = {TICKETS: self._tickets, REPLIES: self._reply_end}

    def issue(self, followers: list[Attempt]) -> None:
        self.followers += followers
        os.write(self._issue, bytes(len(followers)))

    def recall(self) -> list[Attempt]:
        """The followers that the interpreter has not reached, and now never will."""
        try:
            count = len(os.read(self._tickets, LONGEST))
        except BlockingIOError:
            return []
        return [self.followers.pop() for _ in range(count)][::-1]

    def replies(self) -> list[dict[str, Any]]:
        """After each of these, the interpreter has begun the next follower."""
        try:
            data = os.read(self._replies, 2 * LONGEST * _LARGEST_REPLY)
        except BlockingIOError:
            return []
        replies, start = [], 0
        while start < len(data):
            end = start + 8 + int.from_bytes(data[start : start + 8], "big")
            replies.append(marshal.loads(data[start + 8 : end]))
            start = end
        return replies

    def close(self) -> None:
        if self.inherited:
            for descriptor in (self._tickets, self._issue, self._replies, self._reply_end):
                os.close(descriptor)


def go_on(reply: dict[str, Any]) -> bool:
    """The interpreter's end: hand in `reply` and claim the next call, if that is allowed."""
    if reply["status"] != "ok" or "leaving" in reply or "left" in reply:
        return False
    if len(data := frame(reply)) > _LARGEST_REPLY:
        return False
    nothing = bytes(4)
    try:
        if ioctl(1, FIONREAD, nothing) != nothing or ioctl(2, FIONREAD, nothing) != nothing:
            return False
        if not os.read(TICKETS, 1):
            return False
    except OSError:
        return False
    os.write(REPLIES, data)
    return True
