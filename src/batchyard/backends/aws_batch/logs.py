"""Reads a job's stream in CloudWatch Logs."""

from typing import NamedTuple

from batchyard.runtime.base.errors import DoNotRetry

from . import answers
from .client import Client, Json

USUAL_GROUP = "/aws/batch/job"
_LAST_LINES = 3


class Stream(NamedTuple):
    """A log stream in CloudWatch Logs."""

    group: str
    name: str

    @classmethod
    def of(cls, job: Json) -> "Stream | None":
        """The stager's stream, which repeats the job's output. None before the job runs."""
        container = answers.staging_container(job)
        options = container.get("logConfiguration", {}).get("options", {})
        name = container.get("logStreamName")
        return cls(options.get("awslogs-group", USUAL_GROUP), name) if name else None

    def _events(self, client: Client, **more: object) -> Json:
        names = {"logGroupName": self.group, "logStreamName": self.name}
        return client.call("logs", "GetLogEvents", **names, **more)

    def after(self, client: Client, token: str) -> tuple[list[str], str]:
        """The next lines, if there are any yet, and the token for those after them."""
        while True:
            given = {"nextToken": token} if token else {}
            try:
                answer = self._events(client, startFromHead=True, **given)
            except DoNotRetry:
                return [], token  # A stream is named before it exists.
            # A page may be empty with more to come. Only an unchanged token is the end.
            if answer["events"] or answer["nextForwardToken"] == token:
                return [event["message"] for event in answer["events"]], answer["nextForwardToken"]
            token = answer["nextForwardToken"]

    def last_words(self, client: Client) -> str:
        events = self._events(client, startFromHead=False, limit=_LAST_LINES)["events"]
        return " ".join(" ".join(event["message"] for event in events).split())[-500:]
