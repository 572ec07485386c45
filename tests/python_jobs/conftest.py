import json
import textwrap

import pytest

HEAD = """\
import json, sys
from pathlib import Path
from batchyard import Batch, Executor, File

batch, jobs = Batch("test"), {}
def add(name, function, *args, **options):
    jobs[name] = batch.python(function, *args, name=name, **options)
    return jobs[name]
"""
TAIL = """
batch.run(quiet=True, parallel=2)
print(json.dumps({name: (job.result(), job.state, job.why) for name, job in jobs.items()}, default=repr))
"""


class Script:
    """A project whose `main.py` adds jobs with `add(name, function, *args)`."""

    def __init__(self, project):
        self.project = project
        self.edit = project.edit
        self.env = {"PYTHONDONTWRITEBYTECODE": "1"}

    def write(self, main, files=()):
        self.project.write("main.py", HEAD + textwrap.dedent(main) + TAIL)
        for name, text in dict(files).items():
            self.project.write(name, text)

    def run(self):
        """The jobs' results. It also sets `ran`, `why` and `stderr`."""
        done = self.project.python("main.py", env=self.env)
        jobs = json.loads(done.stdout.splitlines()[-1])
        self.ran = {name for name, job in jobs.items() if job[1] != "reused"}
        self.why = {name: job[2] for name, job in jobs.items()}
        self.stderr = done.stderr
        return {name: job[0] for name, job in jobs.items()}


@pytest.fixture
def script(project):
    return Script(project)
