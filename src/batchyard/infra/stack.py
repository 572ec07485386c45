"""One CloudFormation stack: its state, changes to it, and why a change failed."""

import json
import re
import time
import uuid
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from batchyard.core.errors import BatchyardError

from .account import Account, AwsError
from .names import Json

POLL_SECONDS = 3.0

_MOST_CAUSES = 4
_MOST_CHARACTERS = 500
_STARTS = ("CREATE_IN_PROGRESS", "UPDATE_IN_PROGRESS", "DELETE_IN_PROGRESS")
_FOLLOWS_ANOTHER = re.compile(r"Resource (creation|update) cancelled")
_NOISE = re.compile(r'Resource handler returned message: "|"? ?\((Service|RequestToken): [^)]*\)"?')
_HINTS = {
    r"not authorized|access ?denied|unauthorized": (
        "docs/targets/aws-setup.md lists the permissions that setting up needs"
    ),
    r"maximum number of (vpcs|internet gateways)": "give an existing VPC with --vpc",
    r"already exists": "choose another --prefix, or remove what has that name",
    r"instance ?types?\b|architecture": "check --instance-type: one architecture, and in this region",
    r"policy .* (does not exist|not attachable)": "check --job-policy",
    r"policy size": "name fewer buckets and secrets, with * or through --job-policy",
    r"dependenc|dependent object|mapped public": "remove what you added to the stack's network",
}


class State(NamedTuple):
    id: str
    status: str

    @property
    def is_changing(self) -> bool:
        # A stack in review waits for a person.
        return self.status.endswith("_IN_PROGRESS") and self.status != "REVIEW_IN_PROGRESS"

    @property
    def never_came_up(self) -> bool:
        return self.status in ("ROLLBACK_COMPLETE", "ROLLBACK_FAILED", "CREATE_FAILED")


class Stack:
    def __init__(self, account: Account, name: str, say: Callable[[str], None]) -> None:
        self._account, self.name, self._say = account, name, say

    def _call(self, operation: str, stack: str, **arguments: Any) -> Any:
        return self._account.call("cloudformation", operation, StackName=stack, **arguments)

    def state(self, id: str = "") -> State | None:
        """A deleted stack is found only by its id."""
        try:
            [found] = self._call("DescribeStacks", id or self.name)["Stacks"]
        except AwsError as error:
            if "does not exist" in error.message:
                return None
            raise
        is_gone = found["StackStatus"] == "DELETE_COMPLETE"
        return None if is_gone else State(found["StackId"], found["StackStatus"])

    def template(self, state: State) -> Json:
        body = self._call("GetTemplate", state.id)["TemplateBody"]
        # The SDK reads one in JSON. One in YAML is not ours.
        return json.loads(json.dumps(body)) if isinstance(body, dict) else {}

    def create(self, template: Json) -> None:
        id = self._call("CreateStack", self.name, **_request(template))["StackId"]
        self._finish(id, "CREATE_COMPLETE", "made", "up")

    def update(self, state: State, template: Json) -> None:
        try:
            self._call("UpdateStack", state.id, **_request(template))
        except AwsError as error:
            if "No updates are to be performed" in error.message:
                return
            raise
        self._finish(state.id, "UPDATE_COMPLETE", "changed", "up")

    def delete(self, state: State) -> None:
        self._call("DeleteStack", state.id)
        self._finish(state.id, "DELETE_COMPLETE", "removed", "down")

    def wait(self, id: str) -> State | None:
        """Until the stack is at rest. Says each part as it is done."""
        told: set[str] = set()
        while True:
            state = self.state(id)
            for event in self._events(id):
                status, part = event["ResourceStatus"], event["LogicalResourceId"]
                is_news = event["EventId"] not in told and not status.endswith("_IN_PROGRESS")
                if is_news and not _is_about_stack(event):
                    told.add(event["EventId"])
                    self._say(f"  {part}: {status.lower().replace('_', ' ')}")
            if not state or not state.is_changing:
                return state
            time.sleep(POLL_SECONDS)

    def _events(self, id: str) -> list[Json]:
        """Those of the latest operation, oldest first."""

        def is_later(event: Json) -> bool:
            return not (_is_about_stack(event) and event["ResourceStatus"] in _STARTS)

        events = self._account.each(
            "cloudformation", "DescribeStackEvents", "StackEvents", StackName=id
        )
        return list(takewhile(is_later, events))[::-1]

    def _finish(self, id: str, wanted: str, verb: str, command: str) -> None:
        state = self.wait(id)
        status = state.status if state else "DELETE_COMPLETE"
        if status != wanted:
            causes = explain(self._events(id))
            then = _WHAT_NOW.get(status, f"Mend that, and run `{command}` again.")
            lines = [f'the stack "{self.name}" could not be {verb} ({status}):', *causes, then]
            raise BatchyardError("\n".join(lines))


STUCK = (
    "Its last change could not be undone. Go on with `aws cloudformation "
    "continue-update-rollback`, or run `down` and then `up`."
)
_WHAT_NOW = {
    "ROLLBACK_COMPLETE": "What was made is removed again. Mend that, and run `up` again.",
    "UPDATE_ROLLBACK_COMPLETE": "The stack is as it was before.",
    "UPDATE_ROLLBACK_FAILED": STUCK,
}


def _request(template: Json) -> Json:
    return {
        "TemplateBody": json.dumps(template, separators=(",", ":")),
        "Capabilities": ["CAPABILITY_NAMED_IAM"],
        # So that the SDK's retry of a call whose answer was lost is not a second request.
        "ClientRequestToken": f"batchyard-{uuid.uuid4()}",
    }


def _is_about_stack(event: Json) -> bool:
    return bool(event["ResourceType"] == "AWS::CloudFormation::Stack")


def explain(events: Sequence[Json]) -> list[str]:
    """The first causes among an operation's events, without the failures that follow from them."""
    reasons = [(event, event.get("ResourceStatusReason") or "") for event in events]
    failed = [
        (event, reason)
        for event, reason in reasons
        if event["ResourceStatus"].endswith("_FAILED") and not _is_about_stack(event)
        if not _FOLLOWS_ANOTHER.match(reason)
    ]
    # A template that is refused as a whole has only the stack's own event.
    failed = failed or [(event, why) for event, why in reasons if why and _is_about_stack(event)]
    lines: list[str] = []
    for event, reason in failed[:_MOST_CAUSES]:
        words = " ".join(_NOISE.sub("", reason).split()) or "no reason was given"
        if len(words) > _MOST_CHARACTERS:
            words = words[: _MOST_CHARACTERS - 3] + "..."
        lines.append(f"  {event['LogicalResourceId']} ({event['ResourceType']}): {words}")
        hint = next((h for form, h in _HINTS.items() if re.search(form, reason, re.I)), None)
        if hint and f"    {hint}" not in lines:
            lines.append(f"    {hint}")
    if len(failed) > _MOST_CAUSES:
        lines.append(f"  and {len(failed) - _MOST_CAUSES} more, in CloudFormation's console")
    return lines or ["  CloudFormation gave no reason."]
