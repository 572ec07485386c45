"""Creates, lists and deletes a config's jobs at Google Batch, and makes python-batch's queue."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from batchyard.backends.google_batch.client import Client
from batchyard.backends.remote.pools.queues.pubsub import PubSub
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.readers.text import quoted
from batchyard.runtime.base.errors import CallFailed, CheckIfArrived, DoNotRetry

from .objections import MOST_TASKS

_T = TypeVar("_T")
_PAUSES = (0.25, 0.5, 1.0, 2.0)
_ORDERING_KEY = "fifo"


class MayExist(BatchyardError):
    """No answer came, so the job may have been created."""


def _patiently(call: Callable[[], _T], what: str) -> _T:
    """Repeats a call while that may help. `what` is what cannot be done if it does not."""
    may_have_arrived = False
    for pause in (*_PAUSES, 0):
        try:
            return call()
        except DoNotRetry as refusal:
            raise BatchyardError(f"Google Batch refuses to {what}: {refusal}") from None
        except CallFailed as error:
            may_have_arrived |= isinstance(error, CheckIfArrived)
            cause = f"Google Batch did not {what} ({error})"
        time.sleep(pause)
    if may_have_arrived:
        raise MayExist(f"{cause}, or its answer was lost; look with --list_jobs before you retry")
    raise BatchyardError(f"{cause}; try again later")


class Service:
    """The jobs of one project and region."""

    def __init__(self, project: str, region: str) -> None:
        self._client = Client(project, region)
        self._pubsub = PubSub(project, self._client.valid_credentials, region)

    def create(self, job_id: str, job: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the job as the service has it, in the API's JSON form."""
        from google.protobuf.json_format import MessageToDict

        name = _patiently(lambda: self._client.create(job_id, job), f"create job {quoted(job_id)}")
        # The job exists, so nothing from here on may look like a failure.
        with contextlib.suppress(CallFailed, BatchyardError):
            if (found := self._client.get(job_id)) is not None:
                return dict(MessageToDict(type(found).pb(found)))
        return {"name": name, **job}

    def states(self) -> list[tuple[str, str]]:
        """Each job's full name, and its state."""
        jobs = _patiently(lambda: list(self._client.jobs()), "list jobs")
        return [
            (job.name, str(getattr(job.status.state, "name", job.status.state))) for job in jobs
        ]

    def delete(self, job: str) -> None:
        """`job` is an id, or a full name."""
        if not _patiently(lambda: self._client.delete(job), f"delete job {quoted(job)}"):
            place = quoted(self._client.parent)
            raise InvalidInput(f"there is no job {quoted(job)} in {place}; see --list_jobs")

    @contextlib.contextmanager
    def new_queue(self, job_id: str, count: int) -> Iterator[None]:
        """Holds the ids from 0, in order. It is removed again unless the job may have been made."""
        if count > MOST_TASKS:
            raise InvalidInput(f"a job can have {MOST_TASKS:,} tasks at most; lower task_count")
        self._client.connect()
        pubsub, subscription = self._pubsub, _subscription_of(job_id)
        try:
            with _explaining():
                pubsub.create(
                    job_id,
                    subscription,
                    enable_message_ordering=True,
                    enable_exactly_once_delivery=True,
                )
                # One try: after a lost answer, another would put ids in twice.
                pubsub.publish(job_id, list(map(str, range(count))), _ORDERING_KEY)
        except BaseException:
            self._discard_queue(job_id)
            raise
        try:
            yield
        except BatchyardError as error:
            if not isinstance(error, MayExist):
                self._discard_queue(job_id)
            raise

    def _discard_queue(self, job_id: str) -> None:
        with contextlib.suppress(OSError, BatchyardError):  # The first error is the news.
            self._pubsub.remove(job_id, _subscription_of(job_id))

    def queue_of(self, previous: str) -> str:
        """The topic that an earlier job's tasks read, which may be that of one before it."""
        topic = previous
        if re.fullmatch(r"[a-z][a-z0-9-]*", previous):
            if (job := _patiently(lambda: self._client.get(previous), "show that job")) is not None:
                runnables = job.task_groups[0].task_spec.runnables
                topic = runnables[0].environment.variables.get("TOPIC_ID", previous)
            with _explaining():
                if self._pubsub.has_subscription(_subscription_of(topic)):
                    return topic
        raise InvalidInput(
            f"--previous_job_id: there is no subscription {quoted(_subscription_of(topic))} in "
            f"{quoted(self._pubsub.project)}; name a job that was created with --pubsub"
        )


def _subscription_of(topic: str) -> str:
    return f"sub-{topic}"


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchyardError(f"{error}; no job was created, so try again") from None
