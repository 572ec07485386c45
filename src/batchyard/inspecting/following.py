"""Reads a job's logs, as they stand or as they grow, wherever it runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from batchyard.backends.base import Backend
from batchyard.backends.logs import Stream, read_files
from batchyard.journal.rows import AttemptRow

from .story import Story, story_of

Pieces = Iterator[tuple[Stream, bytes]]
_SMALL = 1 << 16
_MOST_SMALL = 5
"""After so many small answers in a row we have caught up with a job that never stops printing."""


class Log:
    """One attempt's. While it is open its target is asked; afterwards its files are here."""

    def __init__(self, story: Story, attempt: AttemptRow, apart: bool) -> None:
        """With `apart`, a service that mixes the two streams will not do."""
        self._layout, self._key, self._apart = story.layout, attempt.key, apart
        self._position: Any = None
        self._counts: dict[str, int] = {}
        self._stack = ExitStack()
        self._backend: Backend | None = None
        if story.open_key == attempt.key:
            self._backend = self._stack.enter_context(story.backend_of(attempt))

    def close(self) -> None:
        self._stack.close()

    def _read(self, has_ended: bool) -> list[tuple[Stream, bytes]]:
        if self._backend is None:
            return read_files(self._layout, "", self._key, self._counts).pieces
        # The files are whole, but a log that began as one stream can only go on as one.
        if self._apart or (has_ended and "both" not in self._counts):
            return Backend.read_log(self._backend, self._key, self._counts).pieces
        printed = self._backend.read_log(self._key, self._position)
        self._position = printed.position
        return printed.pieces

    def news(self, has_ended: bool) -> Pieces:
        small = 0
        while (has_ended or small < _MOST_SMALL) and (pieces := self._read(has_ended)):
            for stream, data in pieces:
                self._counts[stream] = self._counts.get(stream, 0) + len(data)
            small = small + 1 if sum(len(data) for _, data in pieces) < _SMALL else 0
            yield from pieces


class _Follower:
    def __init__(self, story: Story, apart: bool, tell: Callable[[str], None]) -> None:
        self.story, self._apart, self._tell = story, apart, tell
        self._began = self._looked = self._heard = time.monotonic()

    def pause(self) -> None:
        """The quieter the job, the longer. Without a driver, a look is a call to its target."""
        now = time.monotonic()
        time.sleep(min(max((now - self._heard) / 10, 0.1), 2.0))
        if self.story.has_driver or now >= self._looked + min((now - self._began) / 4, 30.0):
            self.story, self._looked = story_of(self.story.layout, self.story.job), now

    def _has_ended(self, key: str) -> bool:
        is_there = any(each.key == key and each.status is None for each in self.story.attempts)
        return not (is_there and self.story.is_under_way)

    def follow(self, attempt: AttemptRow) -> Pieces:
        log, trouble = Log(self.story, attempt, self._apart), ""
        try:
            while not self._has_ended(attempt.key):
                try:
                    for piece in log.news(has_ended=False):
                        self._heard = time.monotonic()
                        yield piece
                except OSError as error:
                    if trouble != (trouble := str(error)):
                        self._tell(f"{trouble}; we keep trying")
                self.pause()
            yield from log.news(has_ended=True)
        finally:
            log.close()


def follow(
    story: Story, only: AttemptRow | None, apart: bool, tell: Callable[[str], None]
) -> Pieces:
    """Until the job has settled, through its retries; or `only` until that attempt has ended."""
    follower = _Follower(story, apart, tell)
    if only:
        yield from follower.follow(only)
        return
    past = [each.id for each in story.attempts if each.key != story.open_key]
    done, has_shown = max(past, default=0), False
    if story.report.state == "waiting" and story.has_driver:
        tell(f'job "{story.report.name}" has not started; waiting for it')
    while True:
        story = follower.story
        if attempt := next((each for each in story.attempts if each.id > done), None):
            if has_shown:
                tell(f"--- attempt {story.number_of(attempt)} ---")
            yield from follower.follow(attempt)
            done, has_shown = attempt.id, True
        elif story.is_under_way:
            follower.pause()
        else:
            break
    if not has_shown:
        tell(f'job "{story.report.name}" is not running; its state is {story.report.state}')
        if attempt := attempt_to_show(story):
            yield from follower.follow(attempt)


def restored_logs(story: Story) -> str:
    """The key of the logs that came with the job's result, if it stands restored from the store."""
    key = story.report.key
    is_own = any(attempt.key == key for attempt in story.attempts)
    return key if story.report.state == "reused" and not is_own else ""


def attempt_to_show(story: Story) -> AttemptRow | None:
    """The latest, unless the job stands reused and so on the work of an earlier one."""
    reused = (each for each in story.attempts if each.key == story.report.key)
    latest = story.attempts[-1] if story.attempts else None
    return next(reused, latest) if story.report.state == "reused" else latest
