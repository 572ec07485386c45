"""Turns the calls of a Python job into one call, whose return value is the list of their results."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import batchyard

from .job import Job, PythonJob
from .placing import STAMP, Placing
from .resource import PythonResult, Resource, ResourceGroup
from .scripts import STATUS

Argument = tuple[str, Any]
"""An argument as (kind, what): plain data, so that nothing of ours must be installed to read it."""


def _performer() -> Callable[..., list[object]]:
    # A local function travels by value. It must use no global of this module.
    def perform(
        calls: Any, aliases: Any, stamp: str, *, hb_out: Any, sources: Any, hb_parents: Any = ()
    ) -> list[object]:
        import copy
        import json
        import os

        scratch = os.environ["BATCH_TMPDIR"] = os.environ["BATCHYARD_SCRATCH"]
        (hb_out / stamp).write_text(os.environ["BATCHYARD_ATTEMPT"])
        for path, source in [*sources.items(), *aliases.items()]:
            link = os.path.join(scratch, path)
            os.makedirs(os.path.dirname(link), exist_ok=True)
            if source:
                os.symlink(os.path.join(scratch, source), link)
        results: list[object] = []

        def value_of(kind: str, what: Any) -> Any:
            if kind in ("input", "output"):
                return os.path.join(scratch if kind == "input" else hb_out, what)
            if kind == "result":
                source, number = what
                values = results if source == "own" else source
                return None if values is None else copy.deepcopy(values[number])
            if kind == "dict":
                return {key: value_of(*node) for key, node in what.items()}
            if kind in ("list", "tuple"):
                return (list if kind == "list" else tuple)(value_of(*node) for node in what)
            return copy.deepcopy(what) if kind == "shared" else what

        async def awaited(awaitable: Any) -> object:
            return await awaitable

        for function, arguments, files in calls:
            args, kwargs = value_of(*arguments)
            result = function(*args, **kwargs)
            if hasattr(type(result), "__await__"):
                import asyncio

                result = asyncio.run(awaited(result))
            results.append(result)
            for form, name in files.items():
                if form == "pickle":
                    import cloudpickle

                    data = cloudpickle.dumps(result)
                else:
                    text = {"str": str, "repr": repr, "json": json.dumps}[form](result)
                    data = (text + "\n").encode()
                (hb_out / name).write_bytes(data)
        return results

    return perform


def _lenient(perform: Callable[..., list[object]], status: str) -> Callable[..., object]:
    def perform_leniently(
        calls: Any, aliases: Any, stamp: str, *, hb_out: Any, sources: Any, hb_parents: Any = ()
    ) -> list[object] | None:
        import traceback

        try:
            results = perform(calls, aliases, stamp, hb_out=hb_out, sources=sources)
        except (Exception, SystemExit):  # noqa: BLE001 (another job fails in its place)
            traceback.print_exc()
            results = None
        (hb_out / status).write_text("1\n" if results is None else "0\n")
        return results

    return perform_leniently


PERFORM: Callable[..., list[object]] = _performer()
PERFORM_LENIENTLY = _lenient(PERFORM, STATUS)
"""For `always_copy_output`: it succeeds whatever the calls raise, so that its files are published."""


class Arguments:
    """The arguments for `PERFORM`. `handle_of` gives the job that stands for an earlier one."""

    def __init__(
        self, job: PythonJob, placing: Placing, handle_of: Callable[[Job], batchyard.Job]
    ) -> None:
        self._job, self._placing, self._handle_of = job, placing, handle_of
        self._open: set[int] = set()
        calls = []
        for call in job._calls:
            self._is_last = call is job._calls[-1]
            files = {form: file._name for form, file in sorted(call.result._files.items())}
            calls.append((call.function, self._node((call.args, call.kwargs)), files))
        self.args = (calls, placing.aliases, STAMP)

    def _node(self, value: Any) -> Argument:
        if isinstance(value, Resource):
            return self._resource(value)
        # A call may change its arguments, which a later call must get as they were.
        plain = ("value" if self._is_last else "shared", value)
        if not isinstance(value, list | tuple | dict) or id(value) in self._open:
            return plain
        self._open.add(id(value))
        nodes = list(map(self._node, value.values() if isinstance(value, dict) else value))
        self._open.remove(id(value))
        if all(kind == plain[0] for kind, _ in nodes):
            return plain
        if isinstance(value, dict):
            return "dict", dict(zip(value, nodes, strict=True))
        return ("list" if isinstance(value, list) else "tuple"), nodes

    def _resource(self, resource: Resource) -> Argument:
        maker = resource._job
        if isinstance(resource, ResourceGroup):
            return "dict", {key: self._resource(file) for key, file in resource._members.items()}
        if isinstance(resource, PythonResult) and maker:
            source = "own" if maker is self._job else self._handle_of(maker)
            return "result", (source, resource._number)
        if maker is self._job:
            return "output", resource._name
        return "input", self._placing.path_of(resource)


def sketch(value: object, name_of: Callable[[Resource], str], depth: int = 6) -> object:
    """Enough of an argument to tell like jobs apart, and the same in every run."""
    if isinstance(value, Resource):
        return name_of(value)
    if value is None or isinstance(value, str | bytes | int | float | PurePath):
        return value
    if depth and isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return [
            sketch(item, name_of, depth - 1) for item, _ in zip(items, range(100), strict=False)
        ]
    return getattr(value, "__qualname__", type(value).__qualname__)
