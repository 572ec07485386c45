"""A large batch's history stays in the journal. Here a few jobs count as many."""

import os

import pytest

from batchyard import Batch
from batchyard.core import specs
from batchyard.driver import driver
from batchyard.journal import known_files
from batchyard.journal.reader import JournalReader
from batchyard.runtime.base import files
from support import ran

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _few_are_many(project, monkeypatch):
    monkeypatch.setattr(specs, "FIRST_PACKED", 0)
    monkeypatch.setattr(known_files, "_MOST_HELD", 1)
    monkeypatch.setattr(driver, "_MOST_UNCOMMITTED", 2)


def gathered(stem="part"):
    batch = Batch("b")
    parts = [
        batch.shell('echo "$n" > "$o"', name=f"{stem}/{n}", params={"n": n}, outputs={"o": f"{n}"})
        for n in range(5)
    ]
    inputs = {"parts": [part["o"] for part in parts]}
    batch.shell('cat "${parts[@]}" > "$o"', inputs=inputs, outputs={"o": "all"})
    return batch


def test_files_that_only_the_journal_knows_are_still_ours_or_the_users(project, monkeypatch):
    read, digest_file = [], files.digest_file
    monkeypatch.setattr(files, "digest_file", lambda *a: read.append(a[0]) or digest_file(*a))
    assert gathered().run().counts == {"succeeded": 6}
    assert not read, "the gather read outputs again that this run had published"
    assert gathered().run().counts == {"reused": 6}
    project.write("3", "edited")
    assert 'output "3" was altered' in gathered().run(dry_run=True).jobs[3].why
    assert sorted(ran(gathered().run(force="part/4"))) == ["part/3", "part/4"]
    assert [name for name in os.listdir() if "kept" in name] == ["3.kept-1"]
    assert gathered("renamed").run().counts == {"reused": 6}
    assert project.read("all").split() == list("01234")


def test_a_reader_keeps_its_view_when_a_driver_starts_meanwhile(project):
    (batch := gathered()).run()
    with JournalReader(batch._layout) as journal:
        journal.prepare_lookups("jobs")
        key = batch._reports[0].key
        gathered().run(force="*")
        assert journal.record(journal.encoded_record(1)).key == key
