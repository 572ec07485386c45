"""The AWS Batch back end: a definition for each shape, and a job or an array for each call."""

import contextlib
import math
import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import json

from batchyard.backends.abilities import Abilities
from batchyard.backends.base import Context, Request, Submission
from batchyard.backends.logs import Printed
from batchyard.backends.remote.backend import RemoteBackend
from batchyard.backends.remote.cloud import CloudProvider
from batchyard.backends.remote.pools.queues.sqs import SqsQueue
from batchyard.backends.remote.provider import Array, Limits, ProviderStatus, SentArray
from batchyard.core.arrays import chunks
from batchyard.core.errors import InvalidInput
from batchyard.core.options import Options
from batchyard.core.units import GIB, parse_duration, parse_size
from batchyard.runtime.base.errors import CheckIfArrived, DoNotRetry, RetryLater
from batchyard.runtime.filesystems.base import split
from batchyard.runtime.protocol.arrays import folder_of

from . import answers, checks, diagnosis, requests, sizes
from .client import Client, Identity, Json, Sqs, StopAndAskForAccess
from .diagnosis import Need
from .logs import Stream
from .polling import Poller, describe_queues, job_id
from .settings import AwsBatchSettings

_TERMINATED_AT_ONCE = 50
_VCPUS_ON_A_DISK = 16
"""Batch chooses the machine. `infra` gives larger ones than this a larger disk."""


class AwsBatchProvider(CloudProvider):
    """Translates arrays into AWS Batch jobs, and registers the job definitions that they need."""

    title = "AWS Batch"
    index_variable = "AWS_BATCH_JOB_ARRAY_INDEX"
    volume = requests.VOLUME
    has_own_volume = True
    # An account may submit 50 times a second, and its reads are only eventually consistent.
    # It never requeues our jobs, so a started job that seems queued is a stale answer.
    limits = Limits(array_size=10_000, submit_gap=0.05, poll_gap=2.0, lag=10.0, start_lag=600.0)
    settings: AwsBatchSettings

    def __init__(self, settings: AwsBatchSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._client = Client(settings.profile, self.credentials_file, settings.region)
        queue_wait, gap = map(parse_duration, (settings.queue_wait, settings.poll_interval))
        self._poller = Poller(self._client, queue_wait, queues_age=gap)
        self._revisions: dict[str, str] = {}
        """The ARN for each definition's name."""
        self._shown: set[str] = set()
        self._log_groups: set[str] = set()
        self._needs: dict[str, set[Need]] = {}
        """By queue, the least that each kind of job in the plan will ask for."""

    def bucket_settings(self) -> Mapping[str, Mapping[str, Any]]:
        given = {
            "profile": self.settings.profile,
            "credentials_file": self.credentials_file,
            "region": self.settings.region or os.environ.get("AWS_REGION"),
        }
        usual = {name: value for name, value in given.items() if value}
        own = split(self.settings.workdir)[0]
        return {"s3://": usual | {"may_be_public": True}, own: {"may_be_public": False}}

    def identity(self, settings: AwsBatchSettings) -> tuple[str, str]:
        who = f'the job role "{settings.job_role}"' if settings.job_role else "the machine's role"
        return who, "allow it s3:GetObject and s3:ListBucket, as `infra aws up --read-bucket` does"

    def shared_disk(self, options: Options, settings: AwsBatchSettings) -> tuple[int, int]:
        if settings.fargate:
            return (sizes.fargate_disk(options.disk) or sizes.USUAL_DISK_GIB) * GIB, 1
        image = options.image or settings.image
        has_stager = bool(image) and not (settings.self_staging or settings.workers)
        vcpus = math.ceil(options.cpu / 1000) + has_stager
        return parse_size(settings.instance_disk), max(_VCPUS_ON_A_DISK // vcpus, 1)

    def refusal(self, options: Options, settings: Any) -> str | None:
        if not settings.fargate:
            memory = options.memory_bytes
            size, _ = sizes.sizes(options.cpu, memory, has_stager=False, fargate=False)
            queue = requests.queue_of(options, settings)
            self._needs.setdefault(queue, set()).add(Need(*size, math.ceil(options.gpus / 1000)))
        return requests.refusal(options, settings) or super().refusal(options, settings)

    def shape(self, submission: Submission) -> Hashable:
        attempt, options = submission.attempt, submission.options
        return (
            self.launch(submission),
            (attempt["cpu"], attempt.get("memory", 0), options.gpus, options.time),
            options.disk if submission.settings.fargate else 0,
            requests.queue_of(options, submission.settings),
            json.encode(submission.settings),
        )

    def _definition(self, array: Array, who: Identity) -> Json:
        first = array.submissions[0]
        try:
            return requests.definition(self.launch(first), first, who)
        except ValueError as error:  # Its memory has grown past what there is.
            raise DoNotRetry(str(error)) from None

    def _submission(self, array: Array, revision: str) -> Json:
        launch = self.launch(array.submissions[0])
        return requests.submission(array, launch, self.variables(array), revision)

    def requests(self, array: Array) -> list[Request]:
        body = self._definition(array, Identity(region=self.settings.region or "REGION"))
        name = body["jobDefinitionName"]
        first = [] if name in self._shown else [Request("RegisterJobDefinition", body)]
        self._shown.add(name)
        return [*first, Request("SubmitJob", self._submission(array, name))]

    def verify(self) -> None:
        self._client.verify()

    def learn_limits(self) -> Limits:
        # The queue is checked once, or one wrong setting would fail every job and its retries.
        settings = self.settings
        with contextlib.suppress(StopAndAskForAccess, DoNotRetry):
            for name in filter(None, (settings.queue, settings.spot_queue)):
                is_fit, cause = checks.queue(self._client, name, settings, must_run=False)
                if not is_fit:
                    raise InvalidInput(cause)
            self._warn_of_misfits()
        return self.limits

    def _warn_of_misfits(self) -> None:
        """Before the first job goes out, as one that no machine fits may not be ready for hours."""
        needs = dict(self._needs)
        for queue in describe_queues(self._client, needs) if needs else ():
            own = needs.get(queue.name) or needs.get(queue.detail["jobQueueArn"], set())
            if not diagnosis.hopeless(queue, Need()):
                causes = (diagnosis.hopeless(queue, need) for need in sorted(own.copy()))
                if cause := next(filter(None, causes), None):
                    warning = f'warning: a job fits no machine of queue "{queue.name}": {cause}'
                    self.context.loop.post(partial(self.context.tell, warning))

    def _revision(self, body: Json) -> str:
        name = body["jobDefinitionName"]
        if name not in self._revisions:
            asked = {"jobDefinitionName": name, "status": "ACTIVE"}
            pages = self._client.pages("batch", "DescribeJobDefinitions", "jobDefinitions", **asked)
            # A later revision may be somebody's edit.
            found = sorted((each for page in pages for each in page), key=lambda d: d["revision"])
            oldest = (
                found[0] if found else self._client.call("batch", "RegisterJobDefinition", **body)
            )
            self._revisions[name] = oldest["jobDefinitionArn"]
        return self._revisions[name]

    def _make_log_group(self, name: str) -> None:
        if name and name not in self._log_groups:
            # It may exist. If it does not and we may not make it, the job's failure says so.
            with contextlib.suppress(DoNotRetry, StopAndAskForAccess):
                self._client.call("logs", "CreateLogGroup", logGroupName=name)
            self._log_groups.add(name)

    def submit(self, array: Array) -> str:
        try:
            self._make_log_group(array.submissions[0].settings.log_group)
            definition = self._definition(array, self._client.identity())
            was_known = definition["jobDefinitionName"] in self._revisions
            body = self._submission(array, self._revision(definition))
        except CheckIfArrived as error:
            raise RetryLater(str(error)) from None  # No job can have come of it.
        # A job may name its own queue, and only a queue can be searched by name.
        self.workdir.write(f"{folder_of(array.name)}/queue", body["jobQueue"].encode())
        try:
            return str(self._client.call("batch", "SubmitJob", **body)["jobId"])
        except DoNotRetry as refusal:
            del self._revisions[definition["jobDefinitionName"]]
            if was_known and body["jobDefinition"] in str(refusal):
                raise RetryLater("the job definition was deregistered meanwhile") from None
            raise DoNotRetry(
                f"{str(refusal).rstrip('.')}; `batchyard doctor` checks the target"
            ) from None

    def find(self, names: Collection[str]) -> Mapping[str, str]:
        ids: dict[str, str] = {}
        for name in names:
            if queue := self.workdir.read(f"{folder_of(name)}/queue"):
                named = {"name": "JOB_NAME", "values": [requests.name_start(name) + "*"]}
                asked = {"jobQueue": queue.decode(), "filters": [named]}
                with contextlib.suppress(DoNotRetry):  # There is no such queue, so no such job.
                    for page in self._client.pages("batch", "ListJobs", "jobSummaryList", **asked):
                        ids |= {name: page[0]["jobId"]} if page else {}
        return ids

    def poll(self, arrays: Sequence[SentArray]) -> Mapping[str, Mapping[int, ProviderStatus]]:
        return self._poller.poll(arrays)

    def cancel(self, arrays: Sequence[SentArray]) -> None:
        # CancelJob would leave alone what has started.
        ids = [array.id for array in arrays if array.is_all]
        ids += [job_id(a, index) for a in arrays if not a.is_all for index in a.indexes]
        reason = answers.OUR_REASON
        for some in chunks(ids, _TERMINATED_AT_ONCE):
            if len(some) > 1 and self._client.offers("batch", "TerminateJobs"):
                # Jobs that the bulk call misses are terminated singly, which gives a reason.
                with contextlib.suppress(DoNotRetry):
                    answer = self._client.call("batch", "TerminateJobs", jobs=some, reason=reason)
                    some = [id for id in some if id not in answer.get("successful", ())]
            for id in some:
                self._client.call("batch", "TerminateJob", jobId=id, reason=reason)

    def queue(self, name: str) -> SqsQueue:
        return SqsQueue(Sqs(self._client), name)

    def read_log(self, element: SentArray, position: Any) -> Printed:
        """The position is a stream and its token."""
        if position is None:
            ids = [job_id(element, index) for index in element.indexes]
            jobs = self._client.call("batch", "DescribeJobs", jobs=ids)["jobs"]
            if not (stream := jobs and Stream.of(jobs[0])):
                return Printed([], None)
            position = (stream, "")
        stream, token = position
        lines, token = stream.after(self._client, token)
        text = "".join(f"{line}\n" for line in lines).encode(errors="replace")
        return Printed([("both", text)] if text else [], (stream, token))

    def check(self) -> list[tuple[bool, str]]:
        if cause := self.refusal(Options(), self.settings):
            return [(False, cause)]
        return list(checks.examine(self._client, self.settings, self.workdir))


class AwsBatchBackend(RemoteBackend):
    Settings = AwsBatchSettings
    Provider = AwsBatchProvider
    abilities = Abilities(images=True, secrets=("aws",), mounts=("nfs",), confines=True)
