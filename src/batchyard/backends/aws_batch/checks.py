"""What `doctor` examines before its probe job: identity, queues, bucket and roles."""

import json
from collections.abc import Callable, Iterator
from functools import partial

from batchyard.core.errors import BatchyardError, explained, nearest
from batchyard.runtime.base.errors import CallFailed, DoNotRetry
from batchyard.runtime.base.workdir import Workdir

from . import diagnosis
from .client import Client, StopAndAskForAccess
from .diagnosis import Need, Queue
from .polling import describe_queues
from .settings import AwsBatchSettings

Finding = tuple[bool, str]
_FOREIGN = {
    "EKS": "EKS",
    "ECS_MANAGED_INSTANCES": "ECS Managed Instances",
    "SAGEMAKER_TRAINING": "SageMaker",
}


def examine(client: Client, settings: AwsBatchSettings, workdir: Workdir) -> Iterator[Finding]:
    yield (found := _tried(partial(_identity, client)))
    if not found[0]:
        return
    for name in filter(None, (settings.queue, settings.spot_queue)):
        yield _tried(partial(queue, client, name, settings))
    yield _tried(partial(_bucket, workdir, settings.workdir))
    for setting in ("job_role", "execution_role"):
        if role := getattr(settings, setting):
            yield _tried(partial(_role, client, setting.replace("_", " "), role))
    if not settings.job_role:
        yield True, "no job_role is set, so jobs reach the workdir with their machine's role"


def _tried(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except (CallFailed, BatchyardError) as error:
        return False, str(error)
    except OSError as error:
        return False, explained(error)


def _identity(client: Client) -> Finding:
    who = client.identity()
    return True, f"the credentials are those of {who.arn}, in {who.region}"


def queue(client: Client, name: str, settings: AwsBatchSettings, must_run: bool = True) -> Finding:
    """Whether it takes jobs with these settings; and with `must_run`, whether any could start."""
    if not (found := describe_queues(client, [name])):
        pages = client.pages("batch", "DescribeJobQueues", "jobQueues")
        names = [each["jobQueueName"] for page in pages for each in page]
        hint = nearest(name, names) or f"; it has {', '.join(names[:20]) or 'none'}"
        return False, f'there is no queue "{name}" in {client.region}{hint}'
    if cause := _misfit(found[0], settings):
        return False, cause
    if must_run and (cause := diagnosis.hopeless(found[0], Need())):
        return False, cause
    environments = ", ".join(each["computeEnvironmentName"] for each in found[0].environments)
    return True, f'queue "{name}" takes jobs, for {environments}'


def _misfit(found: Queue, settings: AwsBatchSettings) -> str | None:
    name = f'queue "{found.name}"'
    if found.detail["state"] != "ENABLED":
        return f"{name} is disabled"
    kinds = {found.detail.get("jobQueueType"), *found.kinds}
    kinds |= {each.get("containerOrchestrationType") for each in found.environments}
    if foreign := [title for kind, title in _FOREIGN.items() if kind in kinds]:
        return f"{name} runs on {foreign[0]}, which takes other job definitions; use EC2 or Fargate"
    if (
        found.kinds
        and (is_fargate := any("FARGATE" in kind for kind in found.kinds)) != settings.fargate
    ):
        kind = "Fargate" if is_fargate else "EC2"
        return f"{name} runs on {kind}; set fargate = {str(is_fargate).lower()}"
    if "schedulingPolicyArn" in found.detail and not settings.share_identifier:
        return f'{name} has a fair-share policy; give the setting "share_identifier"'
    if "schedulingPolicyArn" not in found.detail and settings.share_identifier:
        return f'{name} has no fair-share policy; leave out the setting "share_identifier"'
    return None


def _bucket(workdir: Workdir, url: str) -> Finding:
    workdir.names("")
    return True, f'the workdir "{url}" can be listed'


def _role(client: Client, what: str, name: str) -> Finding:
    role = f'the {what} "{name}"'
    try:
        found = client.call("iam", "GetRole", RoleName=name.rpartition("/")[2])["Role"]
    except StopAndAskForAccess:
        return True, f"{role} is left to the probe job, as iam:GetRole is not allowed"
    except DoNotRetry:
        return False, f"{role} does not exist in account {client.identity().account}"
    if found["Arn"] != client.identity().role(name):
        return False, f"{role} is {found['Arn']}; give that"
    if "ecs-tasks.amazonaws.com" not in json.dumps(found.get("AssumeRolePolicyDocument")):
        return False, f"{role} must trust ecs-tasks.amazonaws.com"
    return True, f"{role} exists, and trusts ECS tasks"
