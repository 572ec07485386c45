"""An AWS account in one region, through boto3: who we are, its network, buckets and jobs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from batchyard.backends.aws_batch.client import session
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.readers.text import listed, quoted

from .choices import Choices
from .names import TAG

_MOST_ZONES = 3
_UNFINISHED = ("RUNNING", "STARTING", "RUNNABLE", "PENDING", "SUBMITTED")
_LOGIN = "give --profile, set AWS_PROFILE or the access key variables, or run `aws configure`"
_STALE = ("ExpiredToken", "ExpiredTokenException", "InvalidClientTokenId", "SignatureDoesNotMatch")


class NoAccount(InvalidInput):
    """There is no region, or there are no credentials."""


class AwsError(BatchyardError):
    """AWS refused a call, or did not answer it even after the SDK's retries."""

    def __init__(self, operation: str, code: str, message: str) -> None:
        hint = f"; {_LOGIN}" if code in _STALE else ""
        if code.startswith(("AccessDenied", "Unauthorized")):
            hint = "; docs/targets/aws-setup.md lists the permissions that setting up needs"
        super().__init__(f"{operation} failed ({code}): {message.rstrip('.')}{hint}")
        self.code, self.message = code, message


class Subnet(NamedTuple):
    id: str
    vpc: str
    is_private: bool
    has_way_out: bool
    pays_for_s3: bool
    """Whether its traffic to S3 goes through a NAT gateway."""


class Account:
    def __init__(self, profile: str, credentials_file: str, region: str) -> None:
        try:
            self._session = session(profile, os.path.expanduser(credentials_file), region)
        except InvalidInput as error:
            if str(error).startswith("no AWS region"):
                raise NoAccount("no AWS region is set: give --region, or set AWS_REGION") from None
            raise
        with _translated("Signing in"):
            if not self._session.get_credentials():
                raise NoAccount(f"there are no AWS credentials: {_LOGIN}")
        self.region: str = self._session.region_name
        self._clients: dict[str, Any] = {}

    def _client(self, service: str) -> Any:
        from botocore.config import Config

        if service not in self._clients:
            config = Config(retries={"mode": "standard"}, connect_timeout=15)
            try:
                self._clients[service] = self._session.client(service, config=config)
            except ValueError as error:
                raise InvalidInput(f"the AWS settings are wrong: {error}") from None
        return self._clients[service]

    def call(self, service: str, operation: str, **arguments: Any) -> Any:
        from botocore import xform_name

        with _translated(f"{service}:{operation}"):
            return getattr(self._client(service), xform_name(operation))(**arguments)

    def each(self, service: str, operation: str, key: str, **arguments: Any) -> Iterator[Any]:
        """The entries under `key`, of as many pages as the caller reads."""
        from botocore import xform_name

        with _translated(f"{service}:{operation}"):
            pages = self._client(service).get_paginator(xform_name(operation))
            for page in pages.paginate(**arguments):
                yield from page.get(key, ())

    @cached_property
    def id(self) -> str:
        return str(self.call("sts", "GetCallerIdentity")["Account"])

    def zones(self) -> tuple[str, ...]:
        """The letters of the zones for a new network."""
        found = self.call("ec2", "DescribeAvailabilityZones")["AvailabilityZones"]
        letters = [
            z["ZoneName"].removeprefix(self.region) for z in found if z["State"] == "available"
        ]
        # Local Zones have longer names.
        return tuple(sorted(letter for letter in letters if len(letter) == 1))[:_MOST_ZONES]

    def subnets(self, vpc: str, ids: Sequence[str]) -> list[Subnet]:
        """Those with these ids, or else all of the VPC."""
        wanted = (
            {"Name": "subnet-id", "Values": ids} if ids else {"Name": "vpc-id", "Values": [vpc]}
        )
        found = list(self.each("ec2", "DescribeSubnets", "Subnets", Filters=[wanted]))
        if missing := sorted(set(ids) - {each["SubnetId"] for each in found}):
            raise InvalidInput(f"--subnet: {self.region} has no {listed(missing)}")
        if not found:
            raise InvalidInput(f"--vpc: {self.region} has no subnet in a VPC {quoted(vpc)}")
        inside = {"Name": "vpc-id", "Values": sorted({each["VpcId"] for each in found})}
        tables = list(self.each("ec2", "DescribeRouteTables", "RouteTables", Filters=[inside]))
        endpoints = self.each("ec2", "DescribeVpcEndpoints", "VpcEndpoints", Filters=[inside])
        to_s3 = [each for each in endpoints if each["ServiceName"].endswith(".s3")]
        free = {table for each in to_s3 for table in each.get("RouteTableIds", ())}
        return sorted(_subnet(each, tables, free) for each in found)

    def machines(self, patterns: Sequence[str]) -> dict[str, int]:
        """The vCPUs of the region's instance types that match."""
        wanted = [{"Name": "instance-type", "Values": patterns}]
        found = self.each("ec2", "DescribeInstanceTypes", "InstanceTypes", Filters=wanted)
        vcpus = {each["InstanceType"]: each["VCpuInfo"]["DefaultVCpus"] for each in found}
        # For Batch, a family does not include its bare metal.
        return {
            name: vcpus[name] for name in sorted(vcpus) if name in patterns or ".metal" not in name
        }

    def bucket(self, choices: Choices) -> str:
        return choices.bucket_name(self.id, self.region)

    def has_bucket(self, choices: Choices) -> bool:
        """Whether a stack of this prefix has made its bucket. Another's of that name is refused."""
        try:
            tags = self._about_bucket("GetBucketTagging", choices)["TagSet"]
        except AwsError as error:
            if error.code == "NoSuchBucket":
                return False
            if error.code not in ("NoSuchTagSet", "AccessDenied"):
                raise
            tags = []
        if {"Key": TAG, "Value": choices.prefix} not in tags:
            raise InvalidInput(
                f'the bucket "{self.bucket(choices)}" exists, and batchyard did not make it or may '
                "not read its tags, so it is left alone; choose another --prefix or --bucket"
            )
        return True

    def bucket_holds_data(self, choices: Choices) -> bool:
        return bool(self._about_bucket("ListObjectsV2", choices, MaxKeys=1).get("Contents"))

    def remove_empty_bucket(self, choices: Choices) -> bool:
        """S3 itself refuses if there is an object or an old version, however new."""
        try:
            self._about_bucket("DeleteBucket", choices)
        except AwsError as error:
            if error.code not in ("BucketNotEmpty", "NoSuchBucket"):
                raise
            return error.code == "NoSuchBucket"
        return True

    def _about_bucket(self, operation: str, choices: Choices, **more: Any) -> Any:
        name = self.bucket(choices)
        return self.call("s3", operation, Bucket=name, ExpectedBucketOwner=self.id, **more)

    def busy_queues(self, queues: Iterable[str]) -> list[str]:
        """Those that have a job which has not finished."""
        there = self.each("batch", "DescribeJobQueues", "jobQueues", jobQueues=sorted(set(queues)))
        names = sorted(queue["jobQueueName"] for queue in there)
        return [name for name in names if any(self._has_job(name, s) for s in _UNFINISHED)]

    def _has_job(self, queue: str, status: str) -> bool:
        return any(
            self.each("batch", "ListJobs", "jobSummaryList", jobQueue=queue, jobStatus=status)
        )


def _subnet(described: Any, tables: Sequence[Any], free: set[str]) -> Subnet:
    """`free` has the ids of the route tables that lead to an endpoint of S3."""
    name, vpc = described["SubnetId"], described["VpcId"]
    links = [(link, t) for t in tables if t["VpcId"] == vpc for link in t.get("Associations", ())]
    own = [table for link, table in links if link.get("SubnetId") == name]
    main = [table for link, table in links if link.get("Main")]
    ways = [
        route
        for table in (own or main)[:1]
        for route in table["Routes"]
        if route.get("DestinationCidrBlock") == "0.0.0.0/0" and route.get("State") != "blackhole"
    ]
    is_public = any(route.get("GatewayId", "").startswith("igw-") for route in ways)
    # An internet gateway serves only machines that have a public address.
    has_way_out = described["MapPublicIpOnLaunch"] if is_public else bool(ways)
    has_nat = any("NatGatewayId" in route for route in ways)
    pays = has_nat and (own or main)[0]["RouteTableId"] not in free
    return Subnet(name, vpc, not is_public, has_way_out, pays)


@contextmanager
def _translated(operation: str) -> Iterator[None]:
    from botocore import exceptions, parsers

    try:
        yield
    except exceptions.ClientError as error:
        said = error.response.get("Error", {})
        raise AwsError(operation, said.get("Code") or "", said.get("Message") or "") from None
    except (exceptions.BotoCoreError, parsers.ResponseParserError) as error:
        raise AwsError(operation, type(error).__name__, " ".join(str(error).split())) from None
