"""Run batches of shell and Python jobs, and reuse finished work.

The names in `__all__` are public; all else is private unless the docs name it. Each is imported
when it is first used, as every command and every job's process pays for this file.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api.batch import Batch
    from .api.executor import Executor
    from .api.exits import without_traceback
    from .api.files import File, Temp
    from .api.job import Job, JobFailed, Output
    from .api.past import PastBatch, PastJob, load
    from .api.run import BatchFailed, Run, TargetInfo
    from .api.sheets import read_sheet
    from .api.started import StartedRun
    from .api.task import JobOptions, Task
    from .core.errors import BatchBusy, BatchyardError, InvalidInput

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "BatchBusy",
    "BatchFailed",
    "BatchyardError",
    "Executor",
    "File",
    "InvalidInput",
    "Job",
    "JobFailed",
    "JobOptions",
    "Output",
    "PastBatch",
    "PastJob",
    "Run",
    "StartedRun",
    "TargetInfo",
    "Task",
    "Temp",
    "load",
    "read_sheet",
    "without_traceback",
]

_HOMES = {
    "Batch": "api.batch",
    "BatchBusy": "core.errors",
    "BatchFailed": "api.run",
    "BatchyardError": "core.errors",
    "Executor": "api.executor",
    "File": "api.files",
    "InvalidInput": "core.errors",
    "Job": "api.job",
    "JobFailed": "api.job",
    "JobOptions": "api.task",
    "Output": "api.job",
    "PastBatch": "api.past",
    "PastJob": "api.past",
    "Run": "api.run",
    "StartedRun": "api.started",
    "TargetInfo": "api.run",
    "Task": "api.task",
    "Temp": "api.files",
    "load": "api.past",
    "read_sheet": "api.sheets",
    "without_traceback": "api.exits",
    # Private, but users get hold of instances, so stored results may name them.
    "Interrupted": "core.errors",
    "NoSuchOutput": "api.job",
    "NotRun": "api.job",
    "RemoteTraceback": "api.job",
    "Url": "api.files",
}
"""The module of each name. Pickles and fingerprints do not hold these, so the modules can move."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = __import__(f"{__name__}.{_HOMES[name]}", fromlist=[name])
        globals()[name] = getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
