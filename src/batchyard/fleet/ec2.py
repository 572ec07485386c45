"""The calls to EC2, through boto3. It knows nothing of configs or of Slurm."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from batchyard.core.arrays import chunks
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.fleet.request import CLUSTER_TAG, TOKEN_TAG
from batchyard.fleet.shortfall import NO_ANSWER

log = logging.getLogger(__package__)

Hook = Callable[[str, dict[str, Any], Any], Mapping[str, Any]]

_MOST_FILTER_VALUES = 200
_MOST_TERMINATED = 1000


@dataclass(frozen=True)
class Instance:
    """A launched instance. `hostname` is its private DNS name without the domain.

    >>> Instance("i-0abc", "10.0.0.7", "ip-10-0-0-7", datetime(2026, 1, 1)).private_ip
    '10.0.0.7'
    """

    id: str
    private_ip: str
    hostname: str
    launch_time: datetime


@dataclass(frozen=True)
class InstanceStatus:
    """What EC2 said of an instance. `instance` is None while it has no address."""

    id: str
    state: str
    state_reason: str
    token: str
    instance: Instance | None

    @property
    def alive(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def terminated(self) -> bool:
        return self.state in ("shutting-down", "terminated")

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> "InstanceStatus":
        instance = None
        # The top-level address may be any card's, on an instance with several network cards.
        address = described.get("PrivateIpAddress")
        for interface in described.get("NetworkInterfaces", []):
            place = interface.get("Attachment", {})
            if place.get("DeviceIndex") == 0 and place.get("NetworkCardIndex", 0) == 0:
                address = interface.get("PrivateIpAddress") or address
        if address and "LaunchTime" in described:
            # A VPC without DNS host names gives none, and the system then names itself like this.
            name = described.get("PrivateDnsName") or "ip-" + address.replace(".", "-")
            instance = Instance(
                described["InstanceId"], address, name.split(".")[0], described["LaunchTime"]
            )
        tags = {tag["Key"]: tag.get("Value", "") for tag in described.get("Tags", [])}
        return cls(
            id=described["InstanceId"],
            state=described.get("State", {}).get("Name", "pending"),
            state_reason=described.get("StateReason", {}).get("Code", ""),
            token=tags.get(TOKEN_TAG, ""),
            instance=instance,
        )


class Ec2Error(BatchyardError):
    """EC2 refused a call, or did not answer it even after the SDK's retries."""

    def __init__(self, operation: str, code: str, message: str, request_id: str = "") -> None:
        request = f" (request {request_id})" if request_id else ""
        super().__init__(f"EC2's {operation} failed with {code}: {message}{request}")
        self.code, self.message, self.request_id = code, message, request_id


class Ec2:
    """One cluster's view of a region. Threads may share it."""

    def __init__(self, cluster: str, region: str | None, sdk_config: Any = None) -> None:
        try:
            import boto3
            from botocore.config import Config
            from botocore.exceptions import BotoCoreError, NoRegionError
        except ImportError:
            raise InvalidInput('EC2 needs boto3: install batchyard with its "aws" extra') from None
        self._cluster = cluster
        try:
            self._client: Any = boto3.Session().client(
                "ec2", region_name=region, config=sdk_config or Config()
            )
        except NoRegionError:
            raise InvalidInput(
                "no AWS region is set: give one, or set AWS_DEFAULT_REGION"
            ) from None
        except (BotoCoreError, ValueError) as error:
            raise InvalidInput(f"the AWS settings are wrong: {error}") from None
        self.region: str = self._client.meta.region_name

    def launch(
        self, operation: str, request: dict[str, Any], hook: Hook | None
    ) -> Mapping[str, Any]:
        with _translated(operation):
            if hook:
                return hook(operation, request, self._client)
            client = self._client
            call = client.run_instances if operation == "RunInstances" else client.create_fleet
            return dict(call(**request))

    def instances(self, token: str | None = None) -> list[InstanceStatus]:
        """The instances with the cluster's tag: all of them, or those of one launch."""
        return self._describe(
            {f"tag:{CLUSTER_TAG}": [self._cluster]}
            | ({f"tag:{TOKEN_TAG}": [token]} if token else {})
        )

    def describe(self, ids: Iterable[str]) -> list[InstanceStatus]:
        # By a filter, because one id that EC2 does not show yet would fail a call by ids.
        return [
            seen
            for some in chunks(list(ids), _MOST_FILTER_VALUES)
            for seen in self._describe({"instance-id": some})
        ]

    def instance_types(self, names: Iterable[str]) -> dict[str, Mapping[str, Any]]:
        """The descriptions of those types that the region has."""
        found: dict[str, Mapping[str, Any]] = {}
        for some in chunks(sorted(set(names)), _MOST_FILTER_VALUES):
            for page in self._pages("DescribeInstanceTypes", {"instance-type": some}):
                found |= {each["InstanceType"]: each for each in page["InstanceTypes"]}
        return found

    def terminate(self, ids: Iterable[str], label: str = "") -> dict[str, Ec2Error]:
        """Terminate what can be, and return the error of each instance that could not."""
        failed: dict[str, Ec2Error] = {}
        batches = chunks(list(ids), _MOST_TERMINATED)
        while batches:
            batch = batches.pop()
            try:
                with _translated("TerminateInstances"):
                    answer = self._client.terminate_instances(InstanceIds=batch)
            except Ec2Error as error:
                # One unknown or protected instance fails the whole call, so close in on it.
                about_one = ("InvalidInstanceID", "OperationNotPermitted", "UnauthorizedOperation")
                if len(batch) > 1 and error.code.startswith(about_one):
                    batches += chunks(batch, (len(batch) + 1) // 2)
                else:
                    failed |= dict.fromkeys(batch, error)
            else:
                log.info("%srequest=%s terminated %s", label, request_id(answer), " ".join(batch))
        return failed

    def _describe(self, filters: Mapping[str, list[str]]) -> list[InstanceStatus]:
        return [
            InstanceStatus.of(described)
            for page in self._pages("DescribeInstances", filters)
            for reservation in page["Reservations"]
            for described in reservation["Instances"]
        ]

    def _pages(self, operation: str, filters: Mapping[str, list[str]]) -> list[Any]:
        from botocore import xform_name

        pages = self._client.get_paginator(xform_name(operation)).paginate(
            Filters=[{"Name": name, "Values": values} for name, values in filters.items()],
            PaginationConfig={"PageSize": 1000 if operation == "DescribeInstances" else 100},
        )
        with _translated(operation):
            return list(pages)


def request_id(answer: Mapping[str, Any]) -> str:
    return str(answer.get("ResponseMetadata", {}).get("RequestId", ""))


@contextmanager
def _translated(operation: str) -> Iterator[None]:
    from botocore import exceptions, parsers

    try:
        yield
    except exceptions.ClientError as error:
        said = error.response.get("Error", {})
        code, message = said.get("Code") or NO_ANSWER, said.get("Message") or ""
        raise Ec2Error(operation, code, message, request_id(error.response)) from error
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        parsers.ResponseParserError,
    ) as error:
        raise Ec2Error(operation, NO_ANSWER, str(error)) from error
    except exceptions.BotoCoreError as error:  # no credentials, or a parameter that EC2 lacks
        raise Ec2Error(operation, type(error).__name__, " ".join(str(error).split())) from error
