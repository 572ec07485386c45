"""What decides where an attempt goes and in which order, with no provider and no worker."""

import re
import sys

import pytest

from batchyard import Batch, InvalidInput
from batchyard.backends.base import Submission
from batchyard.backends.remote.pools.pool import Pool, SharedState
from batchyard.backends.remote.pools.records import News
from batchyard.backends.remote.pools.sizing import worker_for
from batchyard.backends.remote.provider import RemoteSettings
from batchyard.core.options import Options
from batchyard.runtime.base import shared_folder
from batchyard.runtime.base.files import write_whole
from batchyard.runtime.cloud import host
from batchyard.runtime.protocol.pools import Claim, mark_idle
from batchyard.runtime.transfer.downloads import folder_of

SETTINGS = RemoteSettings(workers=1)


def job(number, priority=0.0, **more):
    attempt = {"key": f"run-{number}", "job": f"job/{number}", "cpu": 1000, **more}
    return Submission(attempt, SETTINGS, Options(), priority)


class Bench:
    """A pool with one worker, whose reports the test writes."""

    def __init__(self, jobs):
        self.shared = SharedState()
        self.pool = Pool("pool", "", (1000, 0), self.shared, file_wait=60)
        self.worker = self.pool.worker_set.add("run-01")
        for number in range(1, jobs + 1):
            self.pool.hold(job(number))

    def pack(self):
        packed = self.pool.pack(workers=1, gap=0.2, now=0.0)
        return [[attempt["key"] for attempt in ticket] for ticket in packed[1]] if packed else []

    def report(self, took=(), ended=(), seconds=5.0, hidden=()):
        news = [{"key": key, "status": "ok", "seconds": seconds} for key in ended]
        found = News([{"took": list(took), "news": news}], True, set(hidden))
        self.pool.heard(self.worker, self.worker.next, found, 0.0, 0.0)

    def finish_all(self, seconds):
        self.report(self.pool.queued, list(self.pool.sent), seconds)

    def statuses(self):
        return [(report["key"], report["status"]) for report in self.shared.reports]


def test_an_urgent_job_that_comes_late_passes_all_but_the_few_in_the_queue():
    bench = Bench(jobs=1000)
    assert bench.pack() == [["run-1"], ["run-2"], ["run-3"], ["run-4"]]
    bench.pool.hold(job(2000, priority=9.0))
    assert bench.pack() == []
    bench.report(took=["run-1-4/0", "run-1-4/1"])
    assert bench.pack() == [["run-2000"], ["run-5"]]


@pytest.mark.parametrize(("seconds", "size"), [(5.0, 1), (0.06, 3)])
def test_only_jobs_that_have_proved_short_share_a_ticket(seconds, size):
    bench = Bench(jobs=1000)
    bench.pack()
    bench.finish_all(seconds)
    assert max(map(len, bench.pack())) == size


def test_an_outcome_counts_once_and_not_after_its_worker_was_given_up():
    bench = Bench(jobs=2)
    bench.pack()
    bench.report(bench.pool.queued, ["run-1", "run-1"])
    bench.pool.worker_set.end(bench.worker, "lost", "silent", now=0.0)
    bench.report()
    bench.report(ended=["run-1", "run-2"])
    assert bench.statuses() == [("run-1", "ok"), ("run-2", "lost")]
    assert bench.pool.load == bench.pool.waiting == 0


def test_a_ticket_that_a_dead_worker_claimed_unreported_is_found_by_its_claim():
    bench = Bench(jobs=2)
    bench.pack()
    bench.pool.gone(bench.worker, {"status": "preempted"}, now=0.0)
    bench.report()
    assert bench.pool.to_inspect == {"run-1-2/0", "run-1-2/1"}
    bench.pool.inspected({"run-1-2/0": Claim("run-01"), "run-1-2/1": None}, lease=9, now=0.0)
    bench.worker = bench.pool.worker_set.workers["run-01"]
    bench.report()
    assert bench.statuses() == [("run-1", "preempted")]
    bench.pool.inspected({"run-1-2/1": None}, lease=9, now=10.0)
    assert bench.statuses()[1:] == [("run-2", "lost")]


def test_tickets_are_queued_again_when_a_worker_found_none_whatever_its_version():
    marked = {"status": "ok", "message": "any words"}
    mark_idle(marked)
    of_the_first_release = {"status": "ok", "message": "it was idle"}
    for outcome, count in [(marked, 2), (of_the_first_release, 2), ({"status": "ok"}, 0)]:
        bench = Bench(jobs=2)
        bench.pack()
        bench.pool.address = {"kind": "folder"}
        bench.pool.gone(bench.worker, outcome, now=0.0)
        assert len(bench.pool.to_put) == count


@pytest.mark.parametrize("has_links", [True, False])
def test_the_first_claim_stands_and_says_whose_it_is(tmp_path, monkeypatch, has_links):
    def refuse(*paths):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr("os.link", refuse)
    path = tmp_path / "claims/0"
    assert [shared_folder.claim(str(path), mark) for mark in (b"first", b"second")] == [True, False]
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == {path: b"first"}


def test_an_outcome_waits_for_outputs_that_the_file_system_shows_late():
    bench = Bench(jobs=2)
    bench.pack()
    bench.report(bench.pool.queued, ["run-1", "run-2"], hidden=["run-1", "run-2"])
    bench.pool.shown(["run-1", "run-2"], still={"run-2"}, began=1.0)
    assert bench.statuses() == [("run-1", "ok")]
    bench.pool.shown(["run-2"], still={"run-2"}, began=61.0)
    assert len(bench.statuses()) == 2


def test_a_worker_has_its_jobs_image_only_where_the_provider_runs_images():
    provisions = {"image": "tool", "secrets": {"TOKEN": "aws:t"}, "requirements": ["x"]}
    assert "provisions" not in worker_for(job(1, provisions=provisions), False).attempt
    worker = worker_for(job(1, provisions=provisions), True)
    assert worker.attempt["provisions"] == {"image": "tool", "secrets": {"TOKEN": "aws:t"}}
    assert worker_for(job(1, provisions={"secrets": {"/etc/key": "aws:t"}}), True) is None


@pytest.mark.slow
def test_a_dry_run_shows_the_workers_that_would_be_submitted(project):
    flags = ["--on", "slurm", "--workers", "4", "--set", "worker_cpu=8", "-n", "--show-requests"]
    shown = project.cli("map", "true", "--count", "20", *flags).stdout
    assert shown.count("--job-name") == 1
    assert all(word in shown for word in ("=worker", "--cpus-per-task=8", "--array=0-2"))
    assert not (project / ".batchyard").exists()


@pytest.mark.slow
def test_jobs_whose_memory_differs_a_little_share_a_pool(project):
    project.write("sizes.csv", "n\n" + "".join(f"{n}\n" for n in range(1000, 3000, 50)))
    project.write("x.yaml", "jobs: {a: {each: sizes.csv, memory: '{n}MiB', run: 'true'}}")
    flags = ["--on", "slurm", "--workers", "4", "-n", "--show-requests"]
    shown = project.cli("run", "x.yaml", *flags).stdout
    assert sorted(re.findall(r"--mem=(\d+)M", shown)) == ["1450", "2950"]


@pytest.mark.parametrize(
    ("target", "options", "workers", "fault"),
    [
        ("", {}, -1, "workers must be a whole number from 0"),
        ("", {}, "4", "workers must be a whole number from 0"),
        ("workers = -2", {}, None, "workers: must be 0 or more"),
        ("worker_cpu = 0", {}, 2, "worker_cpu: must be at least 0.1"),
        ("worker_memory = 4000", {}, 2, "worker_memory: .* add a unit"),
        ('worker_time = "soon"', {}, 2, "worker_time: cannot read"),
        ("worker_lease = 1", {}, 2, "worker_lease: must be at least 5s"),
        ("", {"settings": {"workers": 3}}, 2, "one job can only have 0"),
    ],
)
def test_wrong_settings_are_refused_before_anything_starts(
    project, target, options, workers, fault
):
    project.write("batchyard.toml", f'[targets.c]\nbackend = "slurm"\n{target}\n')
    batch = Batch("wrong")
    batch.shell("true", **options)
    with pytest.raises(InvalidInput, match=fault):
        batch.run(on="c", workers=workers, dry_run=True)


def test_a_batch_that_asks_for_workers_runs_unchanged_on_local_cores(project):
    batch = Batch("here")
    batch.shell("true")
    assert batch.run(workers=4).counts == {"succeeded": 1}


def test_a_worker_in_a_cloud_drops_old_downloads_but_none_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_MOST_SPARE_BYTES", 250)
    monkeypatch.setattr("sys.path", sys.path[:])
    machine = host.CloudHost({"runtime": "s3://b/runtime.zip", "bucket": {}}, str(tmp_path))
    machine.localise = lambda attempt: attempt

    def start(*names):
        staging = {"cache": str(tmp_path), "sources": {f"/{n}": f"s3://b/{n}" for n in names}}
        for name in names:
            write_whole(f"{folder_of(str(tmp_path), f's3://b/{name}')}/{name}", bytes(100))
        return machine.prepare({"staging": staging, "reads": [(f"/{n}", "", "") for n in names]})

    start("long")
    for name in "abcd":
        machine.conclude(start("shared", name), {})
    assert {path.name for path in tmp_path.glob("*/*/*")} == {"long", "shared", "d"}


def test_workers_that_hang_before_their_first_job_are_not_replaced_for_ever():
    worker_set = Bench(jobs=1).pool.worker_set
    for number in range(1, 4):
        assert worker_set.may_grow
        worker = worker_set.add(f"run-0{number}")
        worker_set.end(worker, "lost", "it was silent", now=0.0)
        worker_set.gone(worker_set.workers.pop(worker.key), {"status": "cancelled"}, now=1.0)
    assert worker_set.failure["message"] == "it was silent"
