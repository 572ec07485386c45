"""A job's peak memory is that of all of its processes together."""

import subprocess
import sys

import pytest

from support import PAIR_OF_HOGS, peak_mebibytes

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]

FORKS = """
import os, time
held = b"x" * (150 << 20)
for _ in range(3):
    if not os.fork():
        time.sleep(2)
        os._exit(0)
for _ in range(3):
    os.wait()
"""


def test_the_processes_of_a_pipe_count_together(project):
    assert 300 < peak_mebibytes(PAIR_OF_HOGS) < 400


def test_memory_that_forked_processes_share_counts_once(project):
    assert 150 < peak_mebibytes(FORKS, shell=sys.executable) < 250


def test_a_function_counts_with_the_programs_that_it_starts(project):
    def work(script):
        subprocess.run(["bash", "-c", script], check=True)

    assert 300 < peak_mebibytes(work, PAIR_OF_HOGS) < 450
