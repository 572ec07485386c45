"""Ordinary Unix accounts, also when the tests are started by root, whom no permission stops."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from batchyard.runtime.base import files
from support import BATCHYARD, REPOSITORY, Project

LAB = 4242
"""The group that the accounts share."""


def _ways_in():
    """Shell lines that show this Python and the source, where a closed folder hides them."""
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, REPOSITORY)}
    lines, covered = [], set()
    for number, path in enumerate(sorted(needed), 3):
        if closed := [p for p in path.parents if not p.stat().st_mode & 0o001]:
            name = shlex.quote(str(path))
            lines.insert(0, f"exec {number}< {name}")
            lines += [f"mount -t tmpfs x {shlex.quote(str(closed[-1]))}"] * (
                closed[-1] not in covered
            )
            lines += [f"mkdir -p {name}", f"mount -c --bind /proc/self/fd/{number} {name}"]
            lines.append(f"exec {number}<&-")
            covered.add(closed[-1])
    return lines


class Account:
    """Runs commands in a project. Without root there is only the account of whoever tests."""

    def __init__(self, project, uid, groups):
        self._project, self.uid, self._prefix = project, os.geteuid(), []
        if not self.uid:
            self.uid = uid
            member = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
            become = f'exec setpriv --reuid={uid} --regid={uid} {member} "$@"'
            lines = ["set -e", "umask 022", *_ways_in(), become]
            self._prefix = ["unshare", "--mount", "sh", "-c", "\n".join(lines), "sh"]

    def start(self, *arguments, before="umask 022", command=BATCHYARD, **options):
        """`before` is shell lines, such as a `umask` or a `ulimit`."""
        shell = [*self._prefix, "bash", "-c", f'{before}; exec "$@"', "bash", *command]
        env = {"HOME": "/nonexistent"} | options.pop("env", {})
        return self._project.start(*arguments, command=shell, env=env, **options)

    def cli(self, *arguments, status=0, **options):
        return self._project.finish(self.start(*arguments, **options), status)

    def sh(self, script, **options):
        return self.cli(script, command=["bash", "-ec"], **options).stdout


@pytest.fixture
def open_project(monkeypatch):
    """A project that every account can reach. pytest's own folders are private."""
    if not os.geteuid():
        if not shutil.which("setpriv") or subprocess.run(["unshare", "-m", "true"]).returncode:
            pytest.skip("root cannot become another user here")
    top = Path(tempfile.mkdtemp(prefix="batchyard-test-")).resolve()
    (top / "project").mkdir()
    monkeypatch.chdir(top / "project")
    project = Project(top / "project")
    project.ledger_file.touch()
    for path in (top, project.folder, project.gates, project.ledger_file):
        path.chmod(0o777)
    yield project
    project.close()
    files.remove(str(top))


@pytest.fixture
def ada(open_project):
    return Account(open_project, 4301, [LAB])


@pytest.fixture
def lab(ada):
    """The id of a group that `ada` is in, other than her own."""
    if not (groups := {LAB} if not os.geteuid() else set(os.getgroups()) - {os.getegid()}):
        pytest.skip("this account has no second group")
    return min(groups)


def _other(project, uid, groups):
    if os.geteuid():
        pytest.skip("only root can act as two users")
    return Account(project, uid, groups)


@pytest.fixture
def grace(open_project):
    """A colleague of `ada`."""
    return _other(open_project, 4302, [LAB])


@pytest.fixture
def stranger(open_project):
    return _other(open_project, 4303, [])
