"""The driver checks directory inputs for many attempts at once, and no job passes on one it consumed."""

import json
from pathlib import Path

import pytest

from batchyard import Batch
from batchyard.driver.reuse import directories
from support import Project, sparse, wait_for

CONSUMED = 'files in its input "in" were changed or deleted during the run; the jobs that had it'
COUNT = 'echo x >> "$LEDGER"; ls "$i" | wc -l > "$o"'


@pytest.fixture(autouse=True)
def _folder(project):
    for name in "abc":
        project.write(f"in/{name}", name)


def add(batch, script, name="eat", **options):
    return batch.shell(script, name=name, inputs={"i": "in/"}, outputs={"o": name}, **options)


def test_a_job_that_consumes_its_raw_directory_fails(project, capsys):
    batch = Batch("consumed")
    job = add(batch, f'{COUNT}; rm -f "$i/a"')
    batch.run(check=False)
    assert job._report.failure.message.startswith(f'{CONSUMED}: "eat"')
    assert project.ledger() == ["x"] and not Path("eat").exists()
    told = capsys.readouterr().err
    assert 'stage_in="copy"' in told and "trying" not in told


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "harm",
    [
        'grep -q z "$i/a" || echo z > "$i/a"',
        '[ ! -e "$i/a" ] || mv "$i/a" .',
        '[ ! -e "$i/a" ] || gzip "$i/a"',
        '[ ! -e "$i/a" ] || { rm "$i/a"; exit 1; }',
    ],
)
def test_no_way_of_consuming_it_is_retried_and_no_later_reader_passes(project, harm, is_large):
    if is_large:
        sparse("in/large", "")
    batch = Batch("consumed")
    job = add(batch, f"{COUNT}; {harm}", retries=2, allow_failure=True)
    later = add(batch, COUNT, "later", after=[job])
    batch.run(check=False)
    assert job._report.failure.message.startswith(CONSUMED)
    assert later._report.failure.message.startswith(CONSUMED)
    assert project.ledger() == ["x"] and not Path("eat").exists() and not Path("later").exists()
    if " mv " in harm:
        assert [path.read_text() for path in Path(".batchyard").rglob("scratch/a")] == ["a"]


@pytest.mark.slow
def test_a_reader_that_starts_and_ends_beside_the_consumer_fails_too(project):
    batch = Batch("consumed")
    add(batch, f'rm "$i/a"; touch "$GATES/eaten"; {Project.WAIT}; touch "$o"', cpu=0.1)
    wait = 'until [ -e "$GATES/eaten" ]; do sleep 0.02; done; sleep 0.05'
    beside = add(batch, COUNT, "beside", cpu=0.1, after=[batch.shell(wait, cpu=0.1)])
    batch.shell('touch "$GATES/open"', after=[beside], always_run=True, cpu=0.1)
    batch.run(check=False)
    assert beside._report.failure.message.startswith(f'{CONSUMED}: "eat"')
    assert not Path("beside").exists()


@pytest.mark.slow
def test_a_directory_that_was_consumed_while_no_driver_ran(project):
    run = f'{COUNT}; {Project.WAIT}; mv "$i/a" "$o"'
    job = {"inputs": {"i": "in/"}, "outputs": {"o": "o"}, "run": run}
    project.write("b.yaml", json.dumps({"jobs": {"eat": job}}))
    driver = project.start("run", "b.yaml")
    project.wait_for_ledger(1)
    driver.kill()
    driver.wait()
    project.open_gate()
    wait_for(lambda: not project.processes())
    assert "were changed or deleted" in project.cli("run", "b.yaml", status=1).stderr
    assert project.ledger() == ["x"] and not Path("o").exists()
    project.cli("clean")
    assert [path.read_text() for path in Path(".batchyard").rglob("outputs/o")] == ["a"]


@pytest.mark.slow
def test_an_adopted_attempt_is_checked_for_a_file_that_came_and_went(project):
    stray = f'[ -e "$LEDGER" ] || touch "$i/d"; {COUNT}; {Project.WAIT}; rm -f "$i/d"'
    job = {"inputs": {"i": "in/"}, "outputs": {"o": "o"}, "run": stray}
    project.write("b.yaml", json.dumps({"jobs": {"count": job}}))
    driver = project.start("run", "b.yaml")
    project.wait_for_ledger(1)
    driver.kill()
    driver.wait()
    project.open_gate()
    wait_for(lambda: not project.processes())
    project.cli("run", "b.yaml")
    assert project.read("o").strip() == "3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "attempts"),
    [('[ -e "$i/a.fai" ] || touch "$i/a.fai"', 2), ('touch "$i/a"', 2), ('ln "$i"/* .', 1)],
)
def test_a_job_may_add_to_touch_and_link_its_raw_directory(project, script, attempts):
    batch = Batch("harmless")
    job = add(batch, f"sleep 0.02; {script}; {COUNT}")
    batch.run()
    assert job.attempts == attempts


@pytest.mark.slow
def test_a_change_between_two_readers_is_nobody_s_fault(project):
    batch = Batch("between")
    first = add(batch, COUNT, "first")
    edit = batch.shell("sleep 0.1; rm in/a; sleep 0.05", cwd=".", after=[first])
    add(batch, COUNT, "second", after=[edit])
    batch.run()
    assert (project.read("first").strip(), project.read("second").strip()) == ("3", "2")


@pytest.mark.slow
@pytest.mark.parametrize("is_changed", [False, True])
def test_one_walk_checks_many_attempts_before_they_publish(project, monkeypatch, is_changed):
    published, walk = [], directories.Walk

    def late_walk(top):
        if not published:
            wait_for(lambda: len(project.ledger()) == 30)
            if is_changed:
                project.write("in/d", "")
        published.append(len(list(project.folder.glob("n*"))))
        return walk(top)

    monkeypatch.setattr(directories, "Walk", late_walk)
    batch = Batch("many")
    for number in range(30):
        add(batch, 'ls "$i" | wc -l > "$o"; echo x >> "$LEDGER"', f"n{number}")
    batch.run()
    assert published[0] == 0 and (is_changed or len(published) < 15)
    assert {int(project.read(f"n{number}")) for number in range(30)} == {3 + is_changed}
