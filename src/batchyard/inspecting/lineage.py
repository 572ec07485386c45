"""Says what made a result, and all that lies above it, from the origins in the journal."""

import time
from collections.abc import Iterator
from typing import Any

from msgspec import json

from batchyard.core.fingerprint import shown
from batchyard.core.spec import is_temp
from batchyard.core.units import counted, format_duration
from batchyard.driver.temps.removed import UNMADE
from batchyard.journal.lock import boot_id
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import Origin
from batchyard.runtime.protocol import is_url
from batchyard.storage.contents import Contents
from batchyard.storage.listings import Listings

Facts = dict[str, Any]
"""One origin, as `why --json` gives it."""
_MOST_LISTED, _DEEPEST_INDENT = 20, 20
_STANDINGS = {
    "unchanged": "is still what was made",
    "changed": "is NOT what was made: it has changed since",
    "missing": "is no longer there",
    "unknown": "could not be checked",
}


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


class Lineage:
    """Reads the origins of one batch."""

    def __init__(self, journal: JournalReader) -> None:
        self._journal, self._layout = journal, journal.layout
        self._names = {job: name for name, job in journal.names().items()}
        self._contents: Contents | None = None

    def facts(self, number: int) -> Facts:
        job, origin = self._journal.origin(number)
        made_in = origin.made_in and dict(
            zip(("project", "batch", "job"), origin.made_in, strict=True)
        )
        return {
            "id": number,
            "job": self._names[job],
            "how": origin.how,
            "made_in": made_in,
            "provider_id": origin.provider_id or None,
            "user": origin.user or None,
            "host": origin.host or None,
            "platform": origin.platform or None,
            "started": origin.started or None,
            "seconds": origin.seconds if origin.how in ("ran", "restored") else None,
            "script": self._journal.script(origin.script) or None,
            "call": origin.call and str(origin.call),
            "arguments": origin.call.whole_arguments if origin.call else {},
            "params": origin.params,
            "options": origin.options,
            "image_digest": origin.image_digest or None,
            "environment": self._journal.function_parts(origin.environment),
            "packages": origin.packages,
            "inputs": [_file(path, digest) for path, digest, _ in origin.inputs],
            "outputs": [_file(path, digest) for path, digest in origin.outputs],
            "parents": origin.parents,
        }

    def above(self, number: int) -> dict[int, Facts]:
        """The facts of an origin, and then of all above it, by id."""
        found: dict[int, Facts] = {}
        stack = [number]
        while stack:
            if (number := stack.pop()) not in found:
                found[number] = self.facts(number)
                stack += reversed(found[number]["parents"])
        return found

    def standings(self, origin: Origin, only: str = "") -> dict[str, str]:
        """By published output, or for the `only` one: a key of `_STANDINGS`."""
        return {
            shown(path): self._standing(path, digest)
            for path, digest in origin.outputs
            if digest and (path == only if only else not is_temp(path))
        }

    def _standing(self, path: str, digest: str) -> str:
        layout = self._layout
        if not self._contents:
            known = self._journal.files(boot_id())
            self._contents = Contents(layout.absolute, known, Listings(layout.made_names))
        try:
            if is_url(path):
                from batchyard.driver.plan.buckets import Buckets

                remote = self._contents.remote or Buckets(layout, self._contents, ()).remote
                location = path + "/" * digest.startswith("dir:")
                seen = remote.seen(location, remote.transfers.listing(location))
            else:
                seen = self._contents.study(path)
        except OSError:
            return "unknown"
        return "missing" if not seen else "unchanged" if seen[1] == digest else "changed"


def _file(path: str, digest: str | None) -> dict[str, object]:
    known = None if digest and digest.startswith(UNMADE) else digest
    return {"path": shown(path), "temp": shown(path) != path, "digest": known}


def standing_lines(standings: dict[str, str]) -> list[str]:
    return [f'"{path}" {_STANDINGS[standing]}' for path, standing in standings.items()]


def _headline(facts: Facts) -> str:
    who = f" by {facts['user']}" * bool(facts["user"]) + f" on {facts['host']}" * bool(
        facts["host"]
    )
    if facts["platform"]:
        who += f" ({facts['platform']})"
    if facts["provider_id"]:
        who += f" as job {facts['provider_id']}"
    if facts["started"]:
        who += f" at {moment(facts['started'])}"
    if facts["how"] == "accepted":
        return f"accepted{who}, as the result of:"
    if facts["how"] == "assumed":
        return f"not run, as the jobs that read its Temps were accepted{who}; it is:"
    made = f"made{who}, in {format_duration(facts['seconds'])}"
    if place := facts["made_in"]:
        where = f'job "{place["job"]}" of batch "{place["batch"]}" in {place["project"]}'
        return f"restored from the store; {made}, as {where}:"
    return made + ":"


def _text(value: object) -> str:
    return json.format(json.encode(value), indent=0).decode()


def _files(kind: str, files: list[dict[str, Any]]) -> Iterator[str]:
    for file in files[:_MOST_LISTED]:
        digest = file["digest"] or "not made"
        yield f"{kind} {'Temp ' * file['temp']}{file['path']}: {digest[:20]}"
    if len(files) > _MOST_LISTED:
        yield f"and {len(files) - _MOST_LISTED:,} more {kind}s, which --json lists"


def fact_lines(facts: Facts) -> Iterator[str]:
    yield _headline(facts)
    lines = [f"| {line}" for line in (facts["script"] or "").strip("\n").splitlines()]
    lines += [f"call {facts['call']}"] * bool(facts["call"])
    lines += [f"param {name} = {_text(value)}" for name, value in facts["params"].items()]
    lines += [f"option {name} = {_text(value)}" for name, value in facts["options"].items()]
    lines += [f"image digest {facts['image_digest']}"] * bool(facts["image_digest"])
    if locked := facts["environment"]:
        lines.append(f"environment of {counted(len(locked), 'locked package')}, which --json lists")
    if packages := facts["packages"]:
        lines.append("packages " + ", ".join(map(" ".join, packages.items())))
    lines += [*_files("input", facts["inputs"]), *_files("output", facts["outputs"])]
    yield from (f"  {line}" for line in lines)


def tree_lines(origins: dict[int, Facts]) -> Iterator[str]:
    """The first of `origins`, with each parent indented below the job that read it."""
    stack, told = [(next(iter(origins)), 0)], set()
    while stack:
        number, depth = stack.pop()
        facts, indent = origins[number], "    " * min(depth, _DEEPEST_INDENT)
        name = f"{indent}{'from ' * bool(depth)}{facts['job']}"
        if number in told:
            yield f"{name}: see above"
            continue
        told.add(number)
        headline, *rest = fact_lines(facts)
        yield f"{name}: {headline}"
        yield from (indent + line for line in rest)
        stack += ((parent, depth + 1) for parent in reversed(facts["parents"]))
