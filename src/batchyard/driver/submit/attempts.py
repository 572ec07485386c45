"""Builds an attempt's spec from its job's spec and what the reuse check saw of the inputs."""

import os
import sys
from binascii import b2a_base64
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from batchyard.core.instructions import Submit
from batchyard.core.options import Options
from batchyard.core.report import Report
from batchyard.core.spec import FileSpec, JobSpec, ResultOf, Variable, files_of
from batchyard.core.text import checked
from batchyard.journal.layout import Layout
from batchyard.runtime import protocol

from ..results import load_result
from ..state import Check

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Attempt, Value

_NOWHERE = "/dev/null/absent"
"""The path given for a failed parent's output. It cannot exist, so `rm -r "$x"/*` is harmless."""
_MEMORY_TO_HASH = 1 << 30
_VERSION = "{}.{}".format(*sys.version_info)


def _value(
    variable: Variable, items: Sequence[str | None], left_out: Sequence[int] = ()
) -> "Value":
    if variable.shape == "one":
        return items[0]
    skipped = set(left_out)
    kept = [item for index, item in enumerate(items) if index not in skipped]
    if variable.shape == "list":
        return kept
    return {
        "keys": [k for index, k in enumerate(variable.keys) if index not in skipped],
        "items": kept,
    }


def _private_folders(spec: JobSpec) -> Mapping[str, str]:
    """A private subfolder for each folder of outputs, if their names clash.

    Otherwise all outputs share one folder, as tools write an index beside its file.
    """
    paths = [path.rpartition("/") for _, _, path in files_of(spec.outputs)]
    if len({name.casefold() for _, _, name in paths}) == len(paths):
        return {}
    folders = dict.fromkeys(folder for folder, _, _ in paths)
    return {folder: f"{number}/" for number, folder in enumerate(folders)}


def _placed(path: str, folder: str) -> str:
    return os.path.relpath(path, folder) if folder and f"{path}/".startswith(f"{folder}/") else path


class AttemptWriter:
    """Builds the `Attempt` record that a back end is given to run."""

    def __init__(self, layout: Layout, reports: Mapping[int, Report]) -> None:
        self._layout = layout
        self._reports = reports

    def write(self, order: Submit, spec: JobSpec, check: Check) -> "Attempt":
        """Raises ValueError if another job's result cannot be given to a script."""
        layout = self._layout
        attempt = protocol.attempt(
            order.key, spec.name, layout.attempt(order.key), order.demand.cpu
        )
        if call := spec.call:
            attempt["call"] = {
                "function": call.function.blob.key,
                "arguments": b2a_base64(call.arguments, newline=False).decode(),
                "blobs": layout.blobs,
                "root": layout.root,
                "python": sys.executable,
                "version": _VERSION,
            }
            if spec.options.isolate:
                attempt["isolate"] = True
            if first := call.initializer:
                arguments = b2a_base64(first.arguments, newline=False).decode()
                attempt["call"]["initializer"] = (first.function.blob.key, arguments)
            if call.needs:
                attempt["call"]["results"] = [self._reports[need.job].result for need in call.needs]
        else:
            attempt["script"] = spec.script
        if spec.options.isolate or not call or spec.outputs or spec.options.stage_in:
            attempt["home"] = layout.home(spec.name)
        if spec.inputs:
            absent = None if spec.call else _NOWHERE
            attempt["inputs"] = {v.name: self._input(v, check, absent) for v in spec.inputs}
            attempt["reads"] = [
                (layout.absolute(path), *seen)
                for _, _, path in files_of(spec.inputs)
                if (seen := check.seen.get(path))
            ]
        if spec.params:
            attempt["params"] = {v.name: self._param(v) for v in spec.params}
        if spec.outputs:
            self._add_outputs(attempt, spec)
        if order.demand.memory:
            attempt["memory"] = order.demand.memory
        if order.devices:
            attempt["devices"] = list(order.devices)
        if order.retry:
            attempt["retry"] = order.retry
        if spec.options.given:
            self._add_options(attempt, spec.options.for_retry(order.retry), check)
        return attempt

    def write_hashing(self, order: Submit, spec: JobSpec) -> "Attempt":
        """An attempt that runs nothing, for the sake of its late digests."""
        attempt = protocol.attempt(order.key, spec.name, self._layout.attempt(order.key), 1000)
        attempt["script"] = "true"
        if order.demand.memory:
            attempt["memory"] = min(order.demand.memory, _MEMORY_TO_HASH)
        return attempt

    def _input(self, variable: Variable, check: Check, absent: str | None) -> "Value":
        items: list[str | None] = []
        left_out = []
        file: FileSpec
        for index, file in enumerate(variable.items):
            if file.path and all(map(check.seen.get, file.members)):
                items.append(self._layout.absolute(file.path))
            else:
                items.append(None if file.optional else absent)
                if any(path in check.dropped for path in file.members):
                    left_out.append(index)
        return _value(variable, items, left_out)

    def _param(self, variable: Variable) -> "Value":
        items = [self._text(i) if type(i) is ResultOf else i for i in variable.items]
        return _value(variable, items, [index for index, item in enumerate(items) if item is None])

    def _text(self, taken: ResultOf) -> str | None:
        from batchyard.runtime.pickles.results import part_of

        report = self._reports[taken.job]
        if report.result is None:
            return None
        try:
            value = part_of(load_result(self._layout, report.result), taken.keys)
            return "" if value is None else checked(str(value))
        except Exception as error:  # noqa: BLE001 (the user's own classes are at work)
            raise ValueError(
                f'cannot take the result of "{report.name}" as text: {error}'
            ) from None

    @staticmethod
    def _add_outputs(attempt: "Attempt", spec: JobSpec) -> None:
        is_single = len(spec.outputs) == 1 and spec.outputs[0].shape == "one"
        folders = {} if is_single else _private_folders(spec)

        def private(path: str) -> str:
            folder, _, name = path.rpartition("/")
            return folders[folder] + name if folders else name

        attempt["outputs"] = {
            v.name: _value(v, [private(file.path) for file in v.items]) for v in spec.outputs
        }
        attempt["makes"] = [
            (private(path), None if file.either else file.directory, file.optional)
            for _, file, path in files_of(spec.outputs)
        ]

    def _add_options(self, attempt: "Attempt", options: Options, check: Check) -> None:
        layout = self._layout
        if options.files:
            attempt["files"] = [
                (layout.absolute(path), _placed(path, options.files_folder), seen[1])
                for path in options.files
                if (seen := check.seen.get(path))
            ]
        if options.all_ranks > 1:
            attempt["ranks"] = options.all_ranks
        if options.time:
            attempt["time"] = options.time
        if options.env:
            attempt["env"] = dict(options.env)
        if options.setup:
            attempt["setup"] = options.setup
        if options.shell != "bash":
            attempt["shell"] = options.shell
        if not options.strict:
            attempt["strict"] = False
        if options.stage_in:
            attempt["stage_in"] = options.stage_in
        if options.cwd:
            attempt["cwd"] = os.path.normpath(layout.absolute(options.cwd))
        if options.checkpoint:
            attempt["checkpoint"] = f"{layout.checkpoints(attempt['job'])}/{check.digest}"
