"""The steps of an attempt, in their order, and those of them that only handle files."""

from __future__ import annotations

import os
import time

from ..base import files
from ..base.errors import WouldBlock
from ..protocol import is_url, needs_supervisor
from . import folders, inputs, on_node, outputs
from .execution import FileStep, Step
from .run import Run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .execution import Execution


def steps_of(execution: Execution) -> list[Step]:
    """Most attempts have no URL and no provisions, and never import the code for those."""
    attempt = execution.attempt
    stage_in = stage_out = upload_logs = redact = start_digests = await_digests = None
    run: Step
    if "staging" in attempt:
        from .transfer import StageIn, StageOut, Transfer, UploadLogs

        transfer = Transfer(execution)
        stage_in, stage_out = StageIn(transfer), StageOut(transfer)
        upload_logs = UploadLogs(transfer) if "logs" in attempt["staging"] else None
    if "late" in attempt:
        from .late import AwaitDigests, StartDigests

        await_digests = AwaitDigests(execution)
        start_digests = StartDigests(await_digests)
    if needs_supervisor(attempt):
        from .supervised import Redact, SupervisedRun

        run = SupervisedRun(execution)
        redact = Redact(execution, run.logs)
    else:
        run = Run(execution)
    steps = [
        TakeFolders(execution),
        start_digests,
        stage_in,
        SetUp(execution),
        AwaitNodes(execution) if "file_wait" in attempt else None,
        run,
        GiveWay(execution) if "home" in attempt and execution.runner.queue else None,
        await_digests,
        Collect(execution),
        stage_out,
        ClearAway(execution),
        redact,
        upload_logs,
    ]
    return [step for step in steps if step]


class TakeFolders(Step):
    """Gets the attempt its scratch folder, and the folder for its outputs."""

    def start(self) -> None:
        execution = self.execution
        try:
            execution.slot = execution.runner.folders.take_slot(execution.attempt)
            if "makes" in execution.attempt:
                execution.private = folders.take_private(execution.attempt)
                outputs.make_folders(execution.attempt, execution.private)
        except OSError as error:
            execution.fail_by(error)
        execution.proceed()


class SetUp(FileStep):
    """Puts the project's files in the scratch folder, and the inputs where the job wants them."""

    def work(self, may_block: bool) -> None:
        execution, attempt = self.execution, self.execution.attempt
        inputs.prepare_places(attempt)
        if "files" in attempt or "stage_in" in attempt:
            if not may_block:
                raise WouldBlock
            inputs.copy_project_files(attempt, f"{execution.slot}/scratch")
            execution.attempt = inputs.side_by_side(attempt, execution.slot)
        if "provisions" in attempt and not needs_supervisor(attempt):
            from ..setup.conda import activated

            execution.attempt = activated(execution.attempt)
        lead = time.monotonic() - execution.began
        execution.inputs_ready = inputs.now_for(attempt, execution.slot)
        if "reads" in attempt:
            execution.outcome["since"] = (execution.inputs_ready, round(lead, 4))
        if "walked" in attempt:
            execution.outcome["unchecked"] = True


class AwaitNodes(Step):
    """Waits until every node of a job sees its inputs, and the folders that were just made."""

    def start(self) -> None:
        self.execution.proceed_after(self._wait)

    def _wait(self) -> None:
        from .slurm_job import await_on_all_nodes

        execution, attempt = self.execution, self.execution.attempt
        paths = on_node.needed(attempt)
        for top in filter(None, (execution.slot, execution.private)):
            for folder, _, names in os.walk(top):
                paths += [folder, *(f"{folder}/{name}" for name in names)]
        await_on_all_nodes(paths, attempt["allocation"][0], attempt["file_wait"])


class GiveWay(Step):
    """Lets the next attempt start first, so that no core idles while this one's files are seen to."""

    def start(self) -> None:
        self.execution.runner.giving_way.append(self.execution)


class Collect(FileStep):
    """Checks that the inputs have stayed as they were, and digests the outputs."""

    def work(self, may_block: bool) -> None:
        execution = self.execution
        warnings = inputs.check(execution, may_block)
        if execution.private:
            made = outputs.Outputs(execution.attempt, execution.slot, execution.private)
            execution.outcome["outputs"] = made.collect() if may_block else made.collect_quickly()
            warnings += made.warnings
            if made.stamps:
                execution.outcome["stamps"] = made.stamps
        for warning in warnings:
            execution.warn(warning)


class ClearAway(FileStep):
    """Frees the attempt's folders. After a failure, what they hold goes beside its logs."""

    runs_after_failure = True

    def work(self, may_block: bool) -> None:
        execution, outcome = self.execution, self.execution.outcome
        slot, private = execution.slot, execution.private
        if not execution.is_ok:
            if not may_block:
                raise WouldBlock
            outcome["stderr"] = execution.logs.excerpt()
            if slot:
                folders.keep(execution.spec, slot, private, retire=outcome["status"] == "lost")
            return
        if private and any(made and not is_url(made[0]) for made in outcome["outputs"]):
            outcome["private"] = private
        elif private and os.path.lexists(private):
            if not may_block:
                raise WouldBlock
            files.remove(private)
        execution.runner.folders.give_back(execution.attempt, slot, may_block)
