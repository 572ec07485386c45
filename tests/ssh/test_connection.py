"""Logging in, and what a lost connection or a dead driver must not cost."""

import itertools
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from crash.storm import Round

from batchyard import Batch
from support import REPOSITORY, needs, wait_for
from terminal import Terminal

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ssh")]

ONE_JOB = "jobs: {a: {inputs: {i: 'ssh://cluster/etc/passwd'}, run: 'true'}, b: {run: 'true'}}"


@needs("bwa", "samtools", "bcftools")
def test_the_variants_example_survives_two_cuts_and_repeats_no_job(laptop):
    leftovers = shutil.ignore_patterns(".batchyard", "results")
    example = REPOSITORY / "examples/variants"
    shutil.copytree(example, laptop.folder, ignore=leftovers, dirs_exist_ok=True)
    # Each job waits for the gate of its number, so that the cuts fall while jobs are out.
    gate = 'echo >> "$LEDGER"; until [ -e "$GATES/$(wc -l < "$LEDGER")" ]; do sleep 0.05; done'
    laptop.configure(setup=gate)
    for number in (1, 3, 4, 5, 7):
        laptop.open_gate(str(number))
    before, driver = laptop.relay.connections, laptop.start("run", "variants.py")
    for number in (2, 6):
        laptop.wait_for_ledger(number)
        laptop.relay.is_down = True
        laptop.relay.cut()
        laptop.open_gate(str(number))
        laptop.cluster.wait_until_idle()
        laptop.relay.is_down = False
    assert len(laptop.finish(driver).stdout.splitlines()) == 1 + 7
    assert len(laptop.ledger()) == 7
    assert laptop.relay.connections - before == 3


def test_commands_share_a_connection_and_jobs_get_the_login_environment(laptop):
    before = laptop.relay.connections
    script = f'echo "$FROM_PROFILE ${{OF_THE_LAPTOP-unset}}"; ls -A {laptop.folder}'
    laptop.cli("map", script, "--count", "1", "--name", "m", env={"OF_THE_LAPTOP": "set"})
    [job] = laptop.jobs("status")
    assert laptop.cli("logs", job).stdout == "yes unset\n"
    doctor = laptop.cli("doctor").stdout
    assert "login has Python 3." in doctor and "a probe job ran" in doctor
    assert laptop.relay.connections - before == 1
    [own] = laptop.cluster.workdir.iterdir()
    assert own.stat().st_mode & 0o777 == 0o700
    wait_for(lambda: not laptop.cluster.agents())


def test_a_passphrase_is_asked_for_once(laptop):
    key = shutil.copy(laptop.cluster.folder / "user", laptop / "key")
    laptop.cluster.run("ssh-keygen", "-q", "-p", "-N", "sesame", "-f", key)
    laptop.configure(host="stranger", more=["-i", "key", "-oBatchMode=no"])
    laptop.write("b.yaml", "jobs: {a: {run: 'true'}}")
    with Terminal("run", "b.yaml") as terminal:
        terminal.expect("Enter passphrase for key 'key': ")
        assert terminal.finish("sesame") == 0
    assert laptop.states("run", "b.yaml") == {"a": "reused"}


def test_a_jump_host_is_passed_and_survives_ctrl_c(laptop):
    laptop.configure(more=["-oProxyCommand=ssh -F " + f"{laptop.cluster.config} -W %h:%p gateway"])
    laptop.write("b.yaml", """jobs: {a: {run: 'echo >> "$LEDGER"; sleep 600'}}""")
    before, driver = laptop.relay.connections, laptop.start("run", "b.yaml")
    laptop.wait_for_ledger(1)
    subprocess.run(["kill", "-INT", "--", f"-{driver.pid}"], check=True)
    laptop.finish(driver, status=130)
    assert laptop.relay.connections - before == 2  # The gateway's, and the one through it.
    assert laptop.states("status") == {"a": "cancelled"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"host": "stranger"}, "cannot log in to stranger: it refused the login"),
        ({"more": ["-oHostKeyAlias=other"]}, "its host key is not known, or has changed"),
        ({"python": "no such $(python)"}, 'login has no "no such $(python)"; name one of 3.11'),
        ({"python": "/bin/false"}, 'on login, "/bin/false" does not start (exit code 1)'),
        ({"python": "~/old"}, 'on login, "~/old" is Python 3.6; name one of 3.11 or later'),
        ({}, "cannot reach login ("),
    ],
)
def test_a_login_that_fails_gets_one_message(laptop, settings, words):
    (old := laptop.cluster.home / "old").write_text("#!/bin/sh\necho batchyard-agent 3 6")
    old.chmod(0o755)
    laptop.configure(**settings)
    laptop.relay.is_down = not settings
    laptop.write("b.yaml", ONE_JOB)
    [line] = laptop.cli("run", "b.yaml", status=2).stderr.splitlines()
    assert 'target "cluster": ' in line and words in line


def test_a_function_is_refused_a_python_of_another_version(laptop, monkeypatch):
    from batchyard import InvalidInput
    from batchyard.backends.slurm import over_ssh

    monkeypatch.setattr(over_ssh, "_VERSION", "3.99")
    batch = Batch("b")
    batch.python(print)
    with pytest.raises(InvalidInput, match=r"a function needs the driver's 3\.99; name that in"):
        batch.run()
    assert not laptop.cluster.workdir.exists()


def _round(laptop, width):
    batch = Round(laptop.folder, width, laptop.ledger_file)
    batch.processes = laptop.processes
    return batch


def test_the_driver_may_die_at_any_step(laptop):
    """Each driver goes on from where the one before it died, and gets a few steps further."""
    batch, die_at = _round(laptop, 1), Path(__file__).parent.parent / "crash/die_at.py"
    for deaths in itertools.count():
        status = batch.start(die_at, str(3 + 2 * deaths)).wait()
        if status == 0:
            break
        assert status == -signal.SIGKILL
        batch.look_for_partial_outputs()
    assert batch.audit().total() == 0, batch.faults
    assert deaths > 3


def test_kills_and_cuts_at_random_times(laptop):
    batch, chance = _round(laptop, 2), random.Random(1)
    for _ in range(6):
        begun, driver = len(batch.attempts()), batch.start()
        wait_for(lambda: len(batch.attempts()) > begun or driver.poll() is not None)  # noqa: B023
        for blow in (laptop.relay.cut, driver.kill):
            try:
                # A cut during its very first login ends a driver, as a wrong host would.
                assert driver.wait(chance.uniform(0, 0.5)) in (0, 2)
            except subprocess.TimeoutExpired:
                blow()
        driver.wait()
        batch.look_for_partial_outputs()
    assert batch.start().wait() == 0
    assert batch.audit().total() == 0, batch.faults
