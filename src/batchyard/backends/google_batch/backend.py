"""The Google Batch back end: an array is one Batch job, and each attempt a task of it."""

import contextlib
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import json, structs

from batchyard.backends.abilities import Abilities
from batchyard.backends.base import Context, Request, Submission
from batchyard.backends.remote.backend import RemoteBackend
from batchyard.backends.remote.cloud import CloudProvider
from batchyard.backends.remote.pools.queues.pubsub import PubSub, PubSubQueue
from batchyard.backends.remote.provider import Array, Limits, ProviderStatus, SentArray
from batchyard.core import units
from batchyard.core.errors import BatchyardError
from batchyard.core.options import Options
from batchyard.core.spec import group_of
from batchyard.runtime.base.errors import DoNotRetry
from batchyard.runtime.filesystems.base import split

from . import answers, checks, machines, names, raw, requests
from .client import Client
from .runnables import VOLUME
from .settings import GoogleSettings

_LIST_AGAIN_AFTER = 60.0
_MOST_LISTED_AGAIN = 5
"""Jobs in one round whose tasks are listed although their counts have not changed."""
_FEW = 10
"""So many jobs are asked about one by one."""
_UNDER_WAY = ("QUEUED", "SCHEDULED", "RUNNING")
_LONGEST_RUN = 14 * 86400
_SECRET = r"(projects/[^/\s]+/(locations/[\w-]+/)?secrets/)?[\w-]+(/versions/[\w-]+)?"


class _Listing(NamedTuple):
    """One listing of a job's tasks."""

    summary: tuple[str, dict[str, int]]
    """The job's state, and how many tasks it had in each of theirs."""
    tasks: dict[int, answers.Task]
    time: float


def _machine_refusal(options: Options, settings: GoogleSettings) -> str | None:
    has_own_gpus = re.match(r"[ag]\d", settings.machine_type) or settings.instance_template
    if options.gpus and not (settings.accelerator or has_own_gpus or settings.job_json):
        return 'its gpus need the setting accelerator, such as "nvidia-l4", or such a machine_type'
    if (gpus := machines.gpus_of(settings.machine_type)) and options.gpus > 1000 * gpus:
        has = units.counted(gpus, "GPU")
        return f'it does not fit the machine_type "{settings.machine_type}", which has {has}'
    size = machines.size_of(settings.machine_type)
    if size and (options.cpu > size[0] or options.memory_bytes > size[1]):
        has = f"{units.counted(size[0] / 1000, 'core')} and {units.format_size(size[1])}"
        return f'it does not fit the machine_type "{settings.machine_type}", which has {has}'
    return None


class GoogleProvider(CloudProvider):
    """Translates arrays into Google Batch jobs, with a task for each attempt."""

    title = "Google Batch"
    element_id = "{id}/taskGroups/group0/tasks/{index}"
    index_variable = "BATCH_TASK_INDEX"
    volume = VOLUME
    fails_together = runs_bare = True
    foreign_settings = ("engine", "ports", "image_cache")
    limits = Limits(array_size=100_000, start_lag=300.0)
    settings: GoogleSettings

    def __init__(self, settings: GoogleSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._batch = os.path.basename(context.layout.folder).partition("+")[0]
        self._prefix = names.id_prefix(settings.job_prefix or self._batch)
        self._encoded: dict[int, tuple[GoogleSettings, bytes]] = {}
        self._listings: dict[str, _Listing] = {}
        self._stale: set[str] = set()
        self._unwanted: dict[str, set[int]] = {}
        """For each job, the tasks that have been cancelled so far."""

    @cached_property
    def client(self) -> Client:
        settings = self.settings
        return Client(settings.project, settings.region, settings.endpoint, self.credentials_file)

    def bucket_settings(self) -> Mapping[str, Mapping[str, Any]]:
        given = {"project": self.settings.project, "credentials_file": self.credentials_file}
        return {"gs://": {name: value for name, value in given.items() if value}}

    def identity(self, settings: GoogleSettings) -> tuple[str, str]:
        who = f'the service account "{settings.service_account}"'
        usual = "the VM's service account (Compute Engine's default, unless a template names one)"
        return (
            who if settings.service_account else usual,
            "grant it roles/storage.objectViewer on that bucket",
        )

    def shared_disk(self, options: Options, settings: GoogleSettings) -> tuple[int, int] | None:
        return requests.shared_disk(options, settings)

    def refusal(self, options: Options, settings: GoogleSettings) -> str | None:
        if options.time > _LONGEST_RUN:
            return "its time is over the 14 days after which Google Batch ends a job"
        for name, reference in options.secrets:
            if not re.fullmatch(_SECRET, reference.partition(":")[2], re.ASCII):
                return f'its secret "{name}" must be gcp:NAME, or gcp:projects/P/secrets/NAME'
        for mount in options.mounts:
            if ":" in mount.path:
                return f'its mount "{mount.path}" cannot have a colon in its path'
            if mount.path and mount.path == settings.workdir_mount.rstrip("/"):
                return f'its mount "{mount.path}" is at the place of workdir_mount'
        return _machine_refusal(options, settings) or super().refusal(options, settings)

    def shape(self, submission: Submission) -> requests.Shape:
        settings = submission.settings
        if id(settings) not in self._encoded:
            self._encoded[id(settings)] = (settings, json.encode(settings, order="sorted"))
        launch, payers = self.launch(submission), {}
        sources = [mount.source for mount in launch.mounts]
        for source in sources + [settings.workdir] * bool(settings.workdir_mount):
            bucket = self.shipper.transfers.filesystems.settings_of(split(source)[0])
            if bucket.get("requester_pays"):
                payers[source] = bucket["project"]
        return requests.shape_of(submission, launch, self._encoded[id(settings)][1], payers)

    def _labels(self, array: Array) -> dict[str, str]:
        groups = dict.fromkeys(group_of(each.attempt["job"]) for each in array.submissions)
        labels = {
            "user": names.user(),
            "service-account": array.submissions[0].settings.service_account.partition("@")[0],
            "batchyard-batch": self._batch,
            "batchyard-job": "_".join(groups),
        }
        return {key: names.label_value(text) for key, text in labels.items() if text}

    def requests(self, array: Array) -> list[Request]:
        settings, count = array.submissions[0].settings, len(array.submissions)
        job = requests.job_of(
            array.shape, settings, count, self.variables(array), self._labels(array)
        )
        id = f"{self._prefix}-{array.name}"
        body = {"parent": self.client.parent, "jobId": id, "requestId": self.client.request_id(id)}
        return [Request("CreateJob", body | {"job": job})]

    def verify(self) -> None:
        self.client.connect()

    def submit(self, array: Array) -> str:
        [request] = self.requests(array)
        try:
            raw.conform("Job", request.body["job"])
        except ValueError as error:
            raise DoNotRetry(f"job_json does not go with the other settings: {error}") from None
        return self.client.create(request.body["jobId"], request.body["job"])

    def find(self, names: Collection[str]) -> Mapping[str, str]:
        ids = {name: self.client.name_of(f"{self._prefix}-{name}") for name in names}
        jobs = self.workdir.each(self.client.get, ids.values())
        return {n: id for (n, id), job in zip(ids.items(), jobs, strict=True) if job is not None}

    def _tasks(self, id: str, job: Any) -> dict[int, answers.Task]:
        """A job's tasks. They are listed again only if its counts have changed, or after a while."""
        state, now, last = answers.state_of(job), time.monotonic(), self._listings.get(id)
        groups = job.status.task_groups.values()
        summary = (state, {name: n for group in groups for name, n in group.counts.items()})
        if not (last and last.summary == summary) or id in self._stale:
            has_none = state in answers.BEFORE_TASKS and summary[1].keys() <= {"PENDING"}
            tasks = {} if has_none and not last else answers.tasks_of(self.client.tasks(id))
            last = self._listings[id] = _Listing(summary, tasks, now)
        return last.tasks

    def _under_way(self) -> dict[str, Any]:
        """The batch's jobs that have not ended, by their ids. A listing may leave any out."""
        label, found = names.label_value(self._batch), {}
        with contextlib.suppress(DoNotRetry, BatchyardError):  # Listing may not be allowed.
            for state in _UNDER_WAY:
                ours = f'labels.batchyard-batch="{label}" AND ' * bool(label)
                for job in self.client.jobs(f'{ours}status.state="{state}"'):
                    found[job.name.rpartition("/")[2]] = job
        return found

    def _statuses(
        self, array: SentArray, listed: Mapping[str, Any]
    ) -> Mapping[int, ProviderStatus]:
        if (job := listed.get(array.id.rpartition("/")[2]) or self.client.get(array.id)) is None:
            last = self._listings.get(array.id)
            was_deleted = last and last.summary[0] == "DELETION_IN_PROGRESS"
            return dict.fromkeys(array.indexes, answers.DELETED) if was_deleted else {}
        tasks = self._tasks(array.id, job)
        requeued = [i for i in array.indexes if i in tasks and tasks[i].is_requeued]
        if requeued and not self.context.read_only:
            # The driver decides what is tried again, and where. So the repeat must do nothing,
            # even if the VM was lost before the attempt was claimed.
            self.cancel_by_marker([structs.replace(array, indexes=requeued)])
            self._unwanted.setdefault(array.id, set()).update(requeued)
        meaning = answers.Meaning(job, tasks)
        return {index: meaning.of(index) for index in array.indexes}

    def poll(self, arrays: Sequence[SentArray]) -> Mapping[str, Mapping[int, ProviderStatus]]:
        self._listings = {a.id: self._listings[a.id] for a in arrays if a.id in self._listings}
        old = time.monotonic() - _LIST_AGAIN_AFTER
        stale = sorted((last.time, id) for id, last in self._listings.items() if last.time <= old)
        self._stale = {id for _, id in stale[:_MOST_LISTED_AGAIN]}
        listed = self._under_way() if len(arrays) > _FEW else {}
        return dict(self.workdir.each(lambda a: (a.name, self._statuses(a, listed)), arrays))

    def _cancel(self, array: SentArray) -> None:
        """Cancel the whole job where possible, as a task with only a marker still takes a VM."""
        unwanted = self._unwanted.setdefault(array.id, set())
        unwanted.update(array.indexes)
        listing = self._listings.get(array.id)
        over = (
            {index for index, task in listing.tasks.items() if task.is_over} if listing else set()
        )
        if array.is_all or len(unwanted | over) == array.size:
            with contextlib.suppress(DoNotRetry):  # It has ended meanwhile.
                self.client.cancel(array.id)
        else:
            self.cancel_by_marker([array])

    def cancel(self, arrays: Sequence[SentArray]) -> None:
        self.workdir.each(self._cancel, arrays)

    @cached_property
    def _pubsub(self) -> PubSub:
        return PubSub(self.settings.project, self.client.valid_credentials)

    def queue(self, name: str) -> PubSubQueue:
        return PubSubQueue(self._pubsub, name)

    def check(self) -> list[tuple[bool, str]]:
        found = list(checks.of_service(self.client, self.settings))
        return [*found, checks.of_bucket(self.workdir, self.settings)]


class GoogleBackend(RemoteBackend):
    Settings = GoogleSettings
    Provider = GoogleProvider
    abilities = Abilities(
        images=True, bare=True, secrets=("gcp",), mounts=("gs", "nfs"), confines=True
    )
    usual_variables = (("project", "GOOGLE_CLOUD_PROJECT"),)
