"""Calls AWS through boto3, once for each call, and says what each way of failing means."""

import os
import re
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from batchyard.backends.remote.call_log import logged
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.runtime.base.errors import CheckIfArrived, DoNotRetry, RetryLater

Json = dict[str, Any]

_THROTTLED = {"TooManyRequestsException", "Throttling", "ThrottlingException", "RequestThrottled"}
_NO_QUEUE = {"QueueDoesNotExist", "AWS.SimpleQueueService.NonExistentQueue"}
_NOT_ACCEPTED = (
    "ExpiredToken",
    "InvalidClientTokenId",
    "InvalidSignature",
    "RequestExpired",
    "SignatureDoesNotMatch",
    "UnrecognizedClient",
)
_LOGGED = frozenset({
    "jobs", "jobSummaryList", "jobId", "arrayJobId", "jobName", "jobStatus", "filters", "values",
    "jobQueue", "jobQueues", "jobQueueName", "computeEnvironments", "computeEnvironmentName",
    "jobDefinition", "jobDefinitions", "jobDefinitionName", "jobDefinitionArn", "computeResources",
    "arrayProperties", "statusSummary", "status", "state", "statusReason", "reason", "successful",
    "attempts", "ecsProperties", "taskProperties", "containerProperties", "containers", "container",
    "name", "image", "logGroupName", "logStreamName", "Arn", "RoleName", "QueueName", "QueueUrl",
    "Failed", "Code", "Message", "ResponseMetadata", "RequestId",
})  # fmt: skip
"""The fields of requests and answers that the log shows. None of them can hold a secret."""
_WRAPPING = re.compile(r"^Error executing request, Exception : |,? RequestId: [\w-]+$")
_GO_ON = "Jobs that were submitted go on, and the same command takes them over"


class StopAndAskForAccess(BatchyardError):
    """The credentials are valid, but lack a permission. That stops the driver, and fails no job."""


class Identity(NamedTuple):
    """The caller's identity. The defaults are placeholders for a dry run, which asks nobody."""

    arn: str = ""
    partition: str = "PARTITION"
    region: str = "REGION"
    account: str = "ACCOUNT"

    def role(self, name: str) -> str:
        """
        >>> Identity("", "aws-cn", "cn-north-1", "111122223333").role("jobs")
        'arn:aws-cn:iam::111122223333:role/jobs'
        """
        start = f"arn:{self.partition}:iam::{self.account}:role/"
        return name if name.startswith("arn:") else start + name

    def secret(self, name: str) -> str:
        """A secret's ARN. ECS would take a bare name for one in Parameter Store."""
        start = f"arn:{self.partition}:secretsmanager:{self.region}:{self.account}:secret:"
        return name if name.startswith("arn:") else start + name


def session(profile: str = "", credentials_file: str = "", region: str = "") -> Any:
    """A boto3 session that has a region. Raises `InvalidInput`."""
    try:
        import boto3
        import botocore.session
        from botocore.exceptions import BotoCoreError
    except ImportError:
        raise InvalidInput('AWS needs boto3: install batchyard with its extra "aws"') from None

    core = botocore.session.Session()
    if credentials_file:
        core.set_config_variable("credentials_file", credentials_file)
        profile = profile or "default"  # Naming one puts it before the environment's keys.
    try:
        made = boto3.Session(botocore_session=core, profile_name=profile or None)
        # boto3 reads only AWS_DEFAULT_REGION, unlike the CLI and the other SDKs.
        if region := region or os.environ.get("AWS_REGION") or made.region_name:
            core.set_config_variable("region", region)
            return made
    except BotoCoreError as error:
        raise InvalidInput(f"AWS's settings cannot be used: {_one_line(error)}") from None
    raise InvalidInput('no AWS region is set; give the setting "region", or set AWS_REGION')


def _one_line(error: object) -> str:
    return " ".join(str(error).split())


class Client:
    """A client for all AWS services, for any thread. It loads boto3 at its first call."""

    def __init__(self, profile: str, credentials_file: str, region: str) -> None:
        self._arguments = (profile, credentials_file, region)
        self._session: Any = None
        self._clients: dict[str, Any] = {}
        self._identity: Identity | None = None
        self._lock = threading.RLock()

    def verify(self) -> None:
        """Raises `InvalidInput` if the SDK, the profile or a region is missing."""
        with self._lock:
            self._session = self._session or session(*self._arguments)

    @property
    def region(self) -> str:
        self.verify()
        return str(self._session.region_name)

    def identity(self) -> Identity:
        if not self._identity:
            arn = self.call("sts", "GetCallerIdentity")["Arn"]
            _, partition, _, _, account, _ = arn.split(":", 5)
            self._identity = Identity(arn, partition, self.region, account)
        return self._identity

    def _of(self, service: str) -> Any:
        with self._lock:
            if service not in self._clients:
                from botocore.config import Config

                # SubmitJob has no token against repeats, and the back end paces all calls itself.
                config = Config(retries={"total_max_attempts": 1}, connect_timeout=15)
                self._clients[service] = self._session.client(service, config=config)
            return self._clients[service]

    def offers(self, service: str, operation: str) -> bool:
        """Whether the installed SDK is new enough to know the operation."""
        self.verify()
        return operation in self._of(service).meta.service_model.operation_names

    def call(self, service: str, operation: str, **body: Any) -> Json:
        """Raises `CallFailed`, or a `BatchyardError` for what only the user can mend."""
        self.verify()
        from botocore import exceptions as sdk
        from botocore import xform_name

        try:
            send = partial(getattr(self._of(service), xform_name(operation)), **body)
            answer: Json = logged(f"{service}:{operation}", body, _LOGGED, send)
        except sdk.ClientError as error:
            raise self._translated(f"{service}:{operation}", error) from None
        except sdk.SSLError as error:
            if "CERTIFICATE" in str(error):
                raise BatchyardError(f"{_one_line(error)}; check AWS_CA_BUNDLE") from None
            raise CheckIfArrived(_one_line(error)) from None
        except sdk.ConnectionError as error:
            raise RetryLater(_one_line(error)) from None
        except (sdk.HTTPClientError, sdk.IncompleteReadError) as error:
            raise CheckIfArrived(_one_line(error)) from None
        except sdk.ParamValidationError as error:
            raise DoNotRetry(f"{_one_line(error)}; boto3 may need an upgrade") from None
        except sdk.NoCredentialsError:
            raise InvalidInput(
                'no AWS credentials were found; give the setting "profile", set the access key '
                "variables, or run `aws configure`"
            ) from None
        # All that is left comes from getting credentials. Stale ones are a RuntimeError.
        except (sdk.BotoCoreError, RuntimeError, ValueError) as error:
            raise self._not_accepted(_one_line(error)) from None
        return answer

    def pages(self, service: str, operation: str, key: str, **body: Any) -> Iterator[list[Json]]:
        while True:
            answer = self.call(service, operation, **body)
            yield answer.get(key, [])
            if not answer.get("nextToken"):
                return
            body["nextToken"] = answer["nextToken"]

    def _not_accepted(self, cause: str) -> BatchyardError:
        profile = f" --profile {self._arguments[0]}" if self._arguments[0] else ""
        return BatchyardError(
            f"the AWS credentials have expired or are not valid ({cause}); renew them, say with "
            f"`aws sso login{profile}`. {_GO_ON}"
        )

    def _translated(self, action: str, error: Any) -> Exception:
        said = error.response.get("Error", {})
        code, words = said.get("Code", ""), _WRAPPING.sub("", _one_line(said.get("Message", "")))
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code in _THROTTLED or status == 429:
            return RetryLater(f"{action} is being throttled")
        if status >= 500 or status == 408:
            return CheckIfArrived(f"{action}: {words or code}")
        if code.startswith(_NOT_ACCEPTED) or error.operation_name.startswith("AssumeRole"):
            return self._not_accepted(words)
        if code in _NO_QUEUE:
            return FileNotFoundError(f"{action}: {words or code}")
        if code.startswith("AccessDenied") or status == 403:
            return StopAndAskForAccess(
                f"AWS denied {action} ({words}); docs/targets/aws.md has the policy to ask for"
            )
        return DoNotRetry(words or code)


class Sqs:
    """Adapts the client to the interface that `SqsQueue` needs."""

    def __init__(self, client: Client) -> None:
        self._client = client

    @property
    def region(self) -> str:
        return self._client.region

    def call(self, operation: str, **body: Any) -> Json:
        try:
            return self._client.call("sqs", operation, **body)
        except DoNotRetry as refusal:
            raise BatchyardError(f"SQS refused {operation}: {refusal}") from None
