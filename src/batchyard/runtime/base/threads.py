"""Runs a function for many items, side by side."""

from __future__ import annotations

import contextlib
from threading import Thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import TypeVar

    _T = TypeVar("_T")
    _R = TypeVar("_R")


def in_parallel(work: Callable[[_T], _R], items: Iterable[_T], at_once: int) -> list[_R]:
    """`map`, on threads. After a failure nothing more is begun, and the first is raised."""
    todo = list(enumerate(items))[::-1]
    if len(todo) < 2:
        return [work(item) for _, item in todo]
    results: dict[int, _R] = {}
    failures: list[BaseException] = []

    def serve() -> None:
        while not failures:
            try:
                index, item = todo.pop()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:  # noqa: BLE001 (raised again below)
                failures.append(error)

    threads = []
    try:
        with contextlib.suppress(RuntimeError):  # There are no more threads to be had.
            for _ in range(min(len(todo), at_once)):
                # Daemon threads, unlike those of concurrent.futures, do not hold up Ctrl-C.
                (thread := Thread(target=serve, daemon=True)).start()
                threads.append(thread)
        for thread in threads:
            thread.join()
        serve()  # Items are left only if no thread could start.
    finally:
        todo.clear()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(results))]
