"""A round of polling 2,000 arrays takes a few listings. None of them runs."""

from bisect import bisect_left

import pytest
from google.cloud import batch_v1

from batchyard.backends.base import Context
from batchyard.backends.google_batch.backend import GoogleBackend, GoogleProvider
from batchyard.backends.remote.arrays.records import ArrayRecords, Wanted
from batchyard.backends.remote.provider import SentArray
from batchyard.journal.layout import Layout
from batchyard.runtime.filesystems.base import PAGE, FileInfo
from batchyard.runtime.protocol import arrays
from batchyard.runtime.transfer.transfers import Transfers
from testbeds.google_batch.service import Job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gcp")]

NAMES = [f"0a1b2c3d-{number:08x}" for number in range(2000)]


@pytest.fixture
def provider(gcp, project):
    place = {"project": "my-project", "region": "us-central1", "workdir": gcp.bucket / "w"}
    context = Context(Layout(str(project.folder), "b"), None)
    return GoogleProvider(GoogleBackend.parse_settings(place), context)


def test_the_service_is_asked_for_a_few_pages(gcp, provider):
    job = {"task_groups": [{"task_count": 2}], "labels": {"batchyard-batch": "b"}}
    for name in NAMES:
        request = batch_v1.CreateJobRequest.pb()(
            parent=provider.client.parent, job_id=name, job=job
        )
        gcp.jobs[name] = Job(gcp, request)
    sent = [SentArray(name, provider.client.name_of(name), 2, [0, 1]) for name in NAMES]
    statuses = provider.poll(sent)
    assert [statuses[name][1].phase for name in NAMES] == ["queued"] * 2000
    assert [len(gcp.requests(call)) for call in ("ListJobs", "GetJob", "ListTasks")] == [6, 0, 0]


def test_the_bucket_is_asked_for_a_few_pages(provider, monkeypatch):
    # Filling an emulator with 8,000 objects would take a minute.
    objects = (arrays.attempts_name(0), arrays.KEYS, arrays.ID, arrays.claim_name(1))
    top, asked = provider.workdir.location, []
    urls = sorted(f"{top}/{arrays.folder_of(name)}/{each}" for name in NAMES for each in objects)

    def page(self, prefix, start=""):
        asked.append(prefix)
        first = bisect_left(urls, max(prefix, start))
        found = [url for url in urls[first : first + PAGE + 1] if url.startswith(prefix)]
        return [FileInfo(url, 1, "1") for url in found[:PAGE]], len(found) > PAGE

    monkeypatch.setattr(Transfers, "page", page)
    news = ArrayRecords(provider).read([Wanted(name, [0, 1], {}) for name in NAMES])
    assert [found.started for _, found in news] == [[1]] * 2000
    assert len(asked) <= 20
