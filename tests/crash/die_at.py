"""Runs a script, and kills its driver just before or after its Nth lasting step.

python die_at.py N SCRIPT
"""

import itertools
import os
import runpy
import signal
import subprocess
import sys

from batchyard.backends.local.backend import LocalBackend
from batchyard.journal.writer import Journal

steps = itertools.count(1)


def step():
    if next(steps) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)


def counted(function):
    def between_steps(*args, **keywords):
        step()
        value = function(*args, **keywords)
        step()
        return value

    return between_steps


if __name__ == "__main__":
    for owner, name in [
        (Journal, "commit"),
        (subprocess, "Popen"),
        (LocalBackend, "submit"),
        (LocalBackend, "close"),
        (os, "rename"),
        (os, "replace"),
    ]:
        setattr(owner, name, counted(getattr(owner, name)))
    runpy.run_path(sys.argv[2], run_name="__main__")
