"""Describes what made a job's result, for `why` and for the store."""

import os
import time
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from batchyard.core.arguments import ShownCall
from batchyard.core.fingerprint import script_digest
from batchyard.core.graph import Graph
from batchyard.core.options import OPTIONS, PROVISIONS, Options
from batchyard.core.report import Report
from batchyard.core.spec import ResultOf, Variable, files_of
from batchyard.journal.rows import Origin
from batchyard.journal.sharing import user_name
from batchyard.storage.contents import Seen

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Outcome

_user_name = cache(user_name)


def of_attempt(outcome: "Outcome", user: int, provider_id: str) -> Origin:
    """Who ran an attempt, where and when."""
    host, platform = outcome.get("machine", ("", ""))
    started, seconds = outcome.get("started", 0.0), outcome.get("seconds", 0.0)
    origin = Origin("ran", outcome["key"], _user_name(user), host, platform, started, seconds)
    origin.provider_id = provider_id
    if "granted" in outcome:
        origin.image_digest = str(outcome["granted"].get("image", ""))
    return origin


def of_acceptance(how: str) -> Origin:
    return Origin(how, "", _user_name(os.geteuid()), os.uname().nodename, started=time.time())


def add_definition(
    origin: Origin,
    graph: Graph,
    reports: Mapping[int, Report],
    job: int,
    seen: Mapping[str, Seen | None],
) -> None:
    """Fill in what the job is, and what it read."""
    spec = graph.jobs[job]
    if spec.call:
        origin.call = spec.shown or ShownCall(spec.call.function.label, {})
    else:
        origin.script = script_digest(spec.script)
    if spec.params:
        origin.params = {param.name: _value(graph, param) for param in spec.params}
    if spec.options.given:
        origin.options = _options(spec.options)
    if seen:
        required = {path for _, file, path in files_of(spec.inputs) if not file.optional}
        origin.inputs = [
            (path, found[1], path in required and path in graph.sources)
            for path, found in seen.items()
            if found
        ]
    if graph.parents[job]:
        read = (reports[parent].origin for parent in sorted(graph.feeders(job)))
        origin.parents = [number for number in read if number]


def _value(graph: Graph, param: Variable) -> object:
    items = [
        {"result_of": graph.jobs[item.job].name} if type(item) is ResultOf else item
        for item in param.items
    ]
    if param.shape == "dict":
        return dict(zip(map(str, param.keys), items, strict=True))
    return items[0] if param.shape == "one" else items


@lru_cache(maxsize=256)
def _options(options: Options) -> dict[str, Any]:
    counted = PROVISIONS.union(name for name, option in OPTIONS.items() if option.fingerprinted)
    values = {
        name: getattr(options, name) for name in sorted(options.given & counted - {"secrets"})
    }
    return values | {"env": dict(options.env)} if "env" in values else values
