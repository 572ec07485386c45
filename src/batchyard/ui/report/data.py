"""What the report's script draws from: a column for each property, of jobs and of attempts."""

from collections.abc import Iterable
from typing import Any

from msgspec import json

from batchyard.core.text import printable
from batchyard.ui.markup import COLOURS, Markup

from .facts import UNMEASURED, Facts, queue_seconds

_LONGEST_TEXT = 1000


def _milliseconds(times: Iterable[float | None]) -> list[int | None]:
    return [None if seconds is None else round(seconds * 1000) for seconds in times]


def script_data(facts: Facts) -> Markup:
    """Times are in milliseconds, from the start of the attempt's run. Texts are stored once."""
    texts: dict[str, int] = {}

    def numbered(column: Iterable[str]) -> list[int]:
        return [texts.setdefault(text, len(texts)) for text in column]

    jobs, attempts = facts.jobs, facts.attempts
    endings = [attempt.ending or UNMEASURED for attempt in attempts]
    places = {attempt.key: place for place, attempt in enumerate(attempts)}
    data: dict[str, Any] = {
        "now": {run: round((facts.now - start) * 1000) for run, start in facts.starts.items()},
        "colours": COLOURS,
        "groups": list(map(printable, facts.groups)),
        "critical": [job.number for job in facts.critical_path],
        "jobs": {
            "name": [printable(job.report.name) for job in jobs],
            "group": numbered(job.group for job in jobs),
            "state": numbered(job.report.state for job in jobs),
            "call": numbered(job.arguments for job in jobs),
            "why": numbered(job.report.why for job in jobs),
            "message": numbered(job.report.message or "" for job in jobs),
            "attempt": [job.attempt and places[job.attempt.key] for job in jobs],
        },
        "attempts": {
            "job": [facts.by_id[attempt.job].number for attempt in attempts],
            "run": [attempt.run for attempt in attempts],
            "status": numbered(attempt.status or "open" for attempt in attempts),
            "target": numbered(attempt.request.target for attempt in attempts),
            "id": [printable(attempt.request.provider_id) for attempt in attempts],
            "submitted": _milliseconds(a.submitted - facts.starts[a.run] for a in attempts),
            "queued": _milliseconds(map(queue_seconds, attempts)),
            "ran": _milliseconds(ending.seconds for ending in endings),
            "cpu": _milliseconds(ending.cpu_seconds for ending in endings),
            "peak": [ending.peak_memory for ending in endings],
            "cores": [attempt.request.demand.cpu for attempt in attempts],
            "memory": [attempt.request.demand.memory for attempt in attempts],
        },
    }
    data["texts"] = [printable(text[:_LONGEST_TEXT]) for text in texts]
    # Without a "<", nothing can end the element that holds this.
    return Markup(json.encode(data).decode().replace("<", "\\u003c"))
