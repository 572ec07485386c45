"""Launches instances, waits for their addresses, and gives back whatever cannot be used."""

import logging
import random
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

from batchyard.core.errors import InvalidInput
from batchyard.fleet.config import Config, Resource, Source, check_name
from batchyard.fleet.ec2 import Ec2, Ec2Error, Hook, Instance, InstanceStatus, request_id
from batchyard.fleet.request import OPERATIONS, build_request
from batchyard.fleet.shortfall import CONFIG_CHANGED, OTHER_REQUEST, Shortfall, explain, kind_of_end

log = logging.getLogger(__package__)

MOST_INSTANCES = 1000
"""In one request. EC2 lets an account start so many at once, and then two a second."""
_MOST_IN_A_LAUNCH = 100_000
ADDRESS_WAIT = 120.0


@dataclass(frozen=True)
class Launch:
    """The result of `Fleet.launch`. `shortfall` is None when every instance is there.

    `returned` has the ids of instances that were launched and terminated again, and `stranded`
    those that EC2 would not terminate, which are yours to deal with.

    >>> Launch(instances=(), shortfall=Shortfall("capacity", "Unsupported", "")).shortfall.kind
    'capacity'
    """

    instances: tuple[Instance, ...]
    shortfall: Shortfall | None = None
    returned: tuple[str, ...] = ()
    stranded: tuple[str, ...] = ()
    token: str = ""
    request_id: str = ""


class Fleet:
    """Launches the resources of a ParallelCluster fleet config.

    `config` and the overrides are paths or parsed JSON. `sdk_config` is a `botocore.config.Config`,
    for retries and proxies. `hook(operation, request, client)` replaces the call to EC2 and returns
    its answer. An instance that has no address after `address_wait` seconds is terminated.

    >>> small = {"Api": "run-instances", "Instances": [{"InstanceType": "c5.large"}]}
    >>> fleet = Fleet("lab", {"cpu": {"small": small}}, region="eu-west-1")
    >>> fleet.request("cpu", "small", 3)["LaunchTemplate"]["LaunchTemplateName"]
    'lab-cpu-small'
    """

    def __init__(
        self,
        cluster: str,
        config: Source,
        *,
        region: str | None = None,
        sdk_config: Any = None,
        run_instances_overrides: Source | None = None,
        create_fleet_overrides: Source | None = None,
        hook: Hook | None = None,
        address_wait: float = ADDRESS_WAIT,
    ) -> None:
        self._cluster = check_name("cluster", cluster)
        self._config = Config(config, run_instances_overrides, create_fleet_overrides)
        self._region, self._sdk_config = region, sdk_config
        self._hook, self._address_wait = hook, address_wait

    def request(
        self,
        queue: str,
        resource: str,
        count: int,
        *,
        all_or_nothing: bool = False,
        token: str | None = None,
    ) -> dict[str, Any]:
        """What `launch` would send first. It needs no credentials and calls nothing."""
        order = Order(
            self._config.resource(queue, resource), count, all_or_nothing, check_token(token)
        )
        return order.parts()[0].request(self._cluster)

    def launch(
        self,
        queue: str,
        resource: str,
        count: int,
        *,
        all_or_nothing: bool = False,
        token: str | None = None,
        job: str | None = None,
    ) -> Launch:
        """Launch up to `count` instances, as in `fleet.launch("cpu", "small", 3).instances`.

        A refusal by EC2 is the result's `shortfall`, not an exception. A second call with the
        same `token` returns the first one's instances. `job` goes into the log lines.
        """
        found = self._config.resource(queue, resource)
        order = Order(found, count, all_or_nothing, check_token(token), job)
        return Launcher(self._cluster, self._ec2, self._hook, self._address_wait).launch(order)

    @cached_property
    def _ec2(self) -> Ec2:
        return Ec2(self._cluster, self._region, self._sdk_config)


@dataclass(frozen=True)
class Order:
    """What one launch asks for."""

    resource: Resource
    count: int
    all_or_nothing: bool
    token: str
    job: str | None = None
    owns_token: bool = False
    """No other order has had its token, so all that was launched with that is this one's."""

    def __post_init__(self) -> None:
        if type(self.count) is not int or not 1 <= self.count <= _MOST_IN_A_LAUNCH:
            raise InvalidInput(f"count is {self.count!r}, but must be 1 to {_MOST_IN_A_LAUNCH:,}")

    def parts(self) -> list["Order"]:
        """One for each request. Their tokens follow from this one's, so a repeat finds them all."""
        return [
            replace(
                self,
                count=min(self.count - done, MOST_INSTANCES),
                token=sha256(f"{self.token} {done}".encode()).hexdigest() if done else self.token,
            )
            for done in range(0, self.count, MOST_INSTANCES)
        ]

    def request(self, cluster: str) -> dict[str, Any]:
        return build_request(
            cluster, self.resource, self.count, all_or_nothing=self.all_or_nothing, token=self.token
        )


@dataclass
class _Answer:
    """What a launch call gave: for each id, what is known of it so far."""

    seen: dict[str, InstanceStatus | None] = field(default_factory=dict)
    errors: list[tuple[str, str]] = field(default_factory=list)
    request_id: str = ""

    @classmethod
    def of(cls, response: Mapping[str, Any]) -> "_Answer":
        answer = cls(request_id=request_id(response))
        for entry in response.get("Instances", []):
            if "InstanceId" in entry:
                answer.seen[entry["InstanceId"]] = InstanceStatus.of(entry)
            answer.seen |= dict.fromkeys(entry.get("InstanceIds", []))
        for error in response.get("Errors", []):
            answer.errors.append((error.get("ErrorCode", ""), error.get("ErrorMessage", "")))
        return answer

    def unsettled(self) -> list[str]:
        return [id for id, s in self.seen.items() if s is None or (s.alive and not s.instance)]

    def usable(self) -> list[Instance]:
        return [s.instance for s in self.seen.values() if s and s.alive and s.instance]


@dataclass(frozen=True)
class Launcher:
    """Carries out orders. Threads may share it."""

    cluster: str
    ec2: Ec2
    hook: Hook | None
    address_wait: float

    def launch(self, order: Order) -> Launch:
        label = f"job={order.job} " if order.job else ""
        answer = self._call_for_each_part(order, label)
        prefix = f"{label}request={answer.request_id or 'none'} "
        for code, message in dict.fromkeys(answer.errors):
            log.info("%s%s: %s", prefix, code, message)
        log.info("%slaunched %s", prefix, " ".join(answer.seen) or "nothing")

        shortfall = explain(answer.errors) if len(answer.seen) < order.count else None
        if not (shortfall and order.all_or_nothing):
            try:
                self._await_addresses(answer, prefix)
            except KeyboardInterrupt:
                self.give_back(answer.seen, label)
                raise
        kept = answer.usable()[: order.count]
        if len(kept) < order.count:
            shortfall = shortfall or self._why_unusable(answer)
            kept = [] if order.all_or_nothing else kept
            log.warning("%sgot %d of %d: %s", prefix, len(kept), order.count, shortfall)

        kept_ids = {instance.id for instance in kept}
        unwanted = [id for id in answer.seen if id not in kept_ids]
        stranded = self.give_back(unwanted, label)
        return Launch(
            instances=tuple(kept),
            shortfall=shortfall,
            returned=tuple(id for id in unwanted if id not in stranded),
            stranded=tuple(stranded),
            token=order.token,
            request_id=answer.request_id,
        )

    def give_back(self, ids: Iterable[str], label: str) -> list[str]:
        """Terminate new instances, which EC2 may not know yet. Returns those that it could not."""
        failed = self.ec2.terminate(ids, label)
        pauses = _pauses(self.address_wait)
        while late := [id for id, error in failed.items() if _may_pass(error)]:
            if (pause := next(pauses, None)) is None:
                break
            time.sleep(pause)
            failed = {id: error for id, error in failed.items() if id not in late}
            failed |= self.ec2.terminate(late, label)
        for id, error in failed.items():
            log.error("%s%s may still be running: %s", label, id, error)
        return list(failed)

    def _call_for_each_part(self, order: Order, label: str) -> _Answer:
        """Stops at the first part that falls short."""
        first, *rest = order.parts()
        whole, wanted = self._call(first, label), first.count
        try:
            for part in rest:
                if len(whole.seen) < wanted:
                    break
                for pause in _pauses(part.count / 2 + self.address_wait):
                    time.sleep(pause)
                    answer = self._call(part, label)
                    if answer.seen or "RequestLimitExceeded" not in dict(answer.errors):
                        break
                whole.seen |= answer.seen
                whole.errors, wanted = answer.errors, wanted + part.count
        except KeyboardInterrupt:
            self.give_back(whole.seen, label)
            raise
        return whole

    def _call(self, order: Order, label: str) -> _Answer:
        operation, resource = OPERATIONS[order.resource.api], order.resource
        what = f"{order.count} of {resource.queue}/{resource.name}"
        log.info("%s%s for %s with token %s", label, operation, what, order.token)
        try:
            return _Answer.of(self.ec2.launch(operation, order.request(self.cluster), self.hook))
        except Ec2Error as error:
            answer = _Answer(errors=[(error.code, error.message)], request_id=error.request_id)
            if order.owns_token and error.code == OTHER_REQUEST:
                answer.errors = [(CONFIG_CHANGED, "the config was edited since this launch began")]
        if explain(answer.errors).kind == "service":  # it may have launched all the same
            try:
                answer.seen = {each.id: each for each in self.ec2.instances(order.token)}
            except Ec2Error as error:
                log.warning("%s%s", label, error)
        return answer

    def _await_addresses(self, answer: _Answer, prefix: str) -> None:
        for pause in _pauses(self.address_wait):
            if not answer.unsettled():
                return
            time.sleep(pause)
            try:
                answer.seen |= {each.id: each for each in self.ec2.describe(answer.unsettled())}
            except Ec2Error as error:
                log.warning("%s%s", prefix, error)
                if not _may_pass(error):
                    answer.errors = [(error.code, error.message)]
                    return
        answer.errors = []

    def _why_unusable(self, answer: _Answer) -> Shortfall:
        if not (late := answer.unsettled()):
            ended = next(each for each in answer.seen.values() if each and not each.alive)
            why = f"{ended.id} ended as it started: {ended.state_reason or ended.state}"
            return Shortfall(kind_of_end(ended.state_reason), "InstanceEnded", why)
        if answer.errors:
            return explain(answer.errors)
        why = f"{' '.join(late)} had no address after {self.address_wait:g} s"
        return Shortfall("service", "NoAddress", why)


def _may_pass(error: Ec2Error) -> bool:
    is_late = error.code == "InvalidInstanceID.NotFound"
    return is_late or explain([(error.code, "")]).kind == "service"


def _pauses(seconds: float) -> Iterator[float]:
    """Growing pauses until `seconds` have passed, after a first of zero."""
    deadline, pause = time.monotonic() + seconds, 0.25
    yield 0
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, pause * random.uniform(0.75, 1.25))
        pause = min(pause * 2, 10)


def check_token(given: str | None) -> str:
    if given is None:
        return uuid.uuid4().hex
    # No wildcards, since the token is also the value of a filter.
    if not re.fullmatch(r"[A-Za-z0-9._:-]{1,64}", given):
        raise InvalidInput(f"token {given!r}: must be 1 to 64 letters, digits or any of . _ : -")
    return given
