"""What a worker writes as it leaves."""

import contextlib
import json

import pytest

from batchyard.runtime.base.loop import Loop
from batchyard.runtime.pool.host import Host
from batchyard.runtime.pool.reporter import Reporter


@pytest.mark.parametrize(
    ("is_closed", "news", "count"),
    [(False, [], 1), (True, [], 0), (None, [], 0), (True, [{"key": "k", "status": "ok"}], 1)],
    ids=["open", "closed", "removed", "closed, with news"],
)
def test_a_bare_goodbye_is_only_for_an_open_pool(tmp_path, is_closed, news, count):
    if is_closed is not None:
        (tmp_path / "orders").write_text(json.dumps({"is_closed": is_closed}))
    host = Host()
    with contextlib.closing(Loop()) as loop:
        reporter = Reporter(loop, host, host.workdir(str(tmp_path)), "w", lease=60)
        for each in news:
            reporter.add(each)
        reporter.leaving()
        reporter.step(0)
        while loop.busy:
            loop.turn(1)
    assert not reporter.is_behind
    assert len(list(tmp_path.glob("w/0/*"))) == reporter.number == count


@pytest.mark.parametrize(("is_closed", "count"), [(False, 1), (True, 0), (None, 0)])
def test_a_worker_that_starts_as_its_pool_is_removed_leaves_no_report(tmp_path, is_closed, count):
    if is_closed is not None:
        (tmp_path / "orders").write_text(json.dumps({"is_closed": is_closed}))
    host = Host()
    with contextlib.closing(Loop()) as loop:
        reporter = Reporter(loop, host, host.workdir(str(tmp_path)), "w", lease=60)
        reporter.step(0)
        while loop.busy:
            loop.turn(1)
    assert not reporter.error
    assert len(list(tmp_path.glob("w/0/*"))) == count
