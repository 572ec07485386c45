"""Runs at the start of each Python that a job starts, and lists the files whose code it executes.

`untracked` reads the list. The program may be any Python, so this file keeps to old syntax.
"""

import os
import sys


def _watch(log: str) -> None:
    library = os.path.dirname(os.__file__) + os.sep

    def hook(event: str, args: "tuple[object, ...]") -> None:
        path = getattr(args[0], "co_filename", "<") if event == "exec" else "<"
        if path.startswith(("<", library)) or "site-packages" in path:
            return
        # A process that has loaded the job's call tells stored code from the rest by itself.
        if any(hasattr(finder, "untracked") for finder in sys.meta_path):
            return
        try:
            changed = os.stat(path).st_mtime_ns
            with open(log, "ab") as file:
                file.write(os.fsencode(str(changed) + " " + os.path.abspath(path) + "\0"))
        except OSError:
            pass

    sys.addaudithook(hook)


def _run_hidden() -> None:
    """Run the `sitecustomize` that this one stands in front of, if there is one."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = ours


if __name__ == "sitecustomize":
    if "BATCHYARD_SCRATCH" in os.environ and hasattr(sys, "addaudithook"):
        _watch(os.environ["BATCHYARD_SCRATCH"] + "/.batchyard-imports")
    _run_hidden()
