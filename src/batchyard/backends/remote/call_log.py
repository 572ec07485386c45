"""Logs the calls to providers and queues, each with its arguments, its answer and its time.

Requests and answers may hold secrets, so only the fields that the caller names are shown.
"""

import re
import time
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from batchyard.core.log import logger

_T = TypeVar("_T")

_ANY_KEY = "*"
_OUR_FIELDS = (
    *(_ANY_KEY, "name", "id", "location", "attempt_keys", "indexes", "array_size"),
    *("phase", "status", "message", "unclaimed"),
)
_MOST_ITEMS = 10
_MOST_CHARACTERS = 1000
_CREDENTIALS = re.compile(
    r"(?<=://)[^\s/]+(?=@)|(://[^\s?]+\?|security-token:|signature=|bearer )[^\s'\"]+",
    re.IGNORECASE,
)


def _text(value: object) -> str:
    """One line, without the passwords and queries of URLs, and without quoted tokens.

    >>> _text("cannot get https://me:pw@host/a?sig=1 with x-amz-security-token:abc")
    'cannot get https://...@host/a?... with x-amz-security-token:...'
    """
    line = " ".join(str(value)[: 8 * _MOST_CHARACTERS].split())
    line = _CREDENTIALS.sub(lambda found: f"{found[1] or ''}...", line)
    return line if len(line) <= _MOST_CHARACTERS else line[:_MOST_CHARACTERS] + "..."


def _listed(items: Collection[Any], show: Callable[[Any], str]) -> str:
    rest = f" and {len(items) - _MOST_ITEMS:,} more" if len(items) > _MOST_ITEMS else ""
    return ", ".join(map(show, islice(items, _MOST_ITEMS))) + rest


def brief(value: Any, fields: Collection[str]) -> str:
    """A value on one line. Of tables and objects, only `fields` and numbers are shown.

    >>> brief({"jobs": [{"id": "a7", "code": 137, "env": {"id": "secret"}}]}, ["jobs", "id"])
    '{jobs=[{id=a7 code=137}]}'

    In a table by index, equal values are shown once.

    >>> brief({0: "running", 1: "lost", 2: "running"}, [])
    '{0, 2: running, 1: lost}'
    """
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return _text(value)
    if not isinstance(value, Mapping):
        if isinstance(value, Collection):
            return f"[{_listed(value, partial(brief, fields=fields))}]"
        value = {name: getattr(value, name, None) for name in fields}
    elif isinstance(next(iter(value), None), int):
        groups: dict[Any, list[int]] = {}
        for index, item in value.items():
            groups.setdefault(item, []).append(index)
        return f"{{{_listed(groups, lambda g: f'{_listed(groups[g], str)}: {brief(g, fields)}')}}}"
    pairs = (
        (name, brief(item, fields))
        for name, item in value.items()
        if name in fields or _ANY_KEY in fields or type(item) is int
    )
    shown = (f"{name}={text}" for name, text in pairs if text not in ("", "None", "[]", "{}"))
    return f"{{{' '.join(shown)}}}"


def logged(
    operation: str,
    arguments: Any,
    fields: Collection[str],
    call: Callable[[], _T],
    shown: Callable[[_T], Any] = lambda answer: answer,
) -> _T:
    """Make a call, and log it if the log is on. `shown` picks what to log of its answer."""
    if not (log := logger("provider")):
        return call()
    began, asked = time.monotonic(), brief(arguments, fields)
    try:
        answer = call()
    except Exception as error:
        took, kind = time.monotonic() - began, type(error).__name__
        log.debug("%s %s failed in %.3fs: %s: %s", operation, asked, took, kind, _text(error))
        raise
    took = time.monotonic() - began
    log.debug("%s %s answered in %.3fs: %s", operation, asked, took, brief(shown(answer), fields))
    return answer


def log_calls(target: object, title: str, *methods: str) -> None:
    """If the log is on, log every later call to these methods of a `Provider` or a `Queue`."""

    def call(operation: str, method: Callable[..., Any], *arguments: Any) -> Any:
        given = arguments[0] if len(arguments) == 1 else arguments
        return logged(operation, given, _OUR_FIELDS, partial(method, *arguments))

    for name in methods if logger("provider") else ():
        setattr(target, name, partial(call, f"{title}: {name}", getattr(target, name)))
