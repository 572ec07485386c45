"""An AWS account for setting up in: moto behind the real SDK, with what its CloudFormation lacks.

moto makes the parts at once and never fails. Here a change takes some polls, can fail with given
events, and honours RetainExceptOnCreate; Batch's parts need no service role, change, and go.
"""

import copy

import boto3
from moto.batch import models as batch
from moto.cloudformation import models, parsing
from moto.iam import models as iam


class Cloud:
    def __init__(self, monkeypatch):
        self.region = "eu-west-1"
        self.operations = []
        self.polls = 2
        """How often a change is seen under way."""
        self.on_poll = lambda: None
        self._failure, self._ending = None, {}
        self._wrap_stacks(monkeypatch)
        _mend_batch(monkeypatch)
        _mend_policies(monkeypatch)

    def client(self, service):
        return boto3.client(service, self.region)

    def fail(self, status, *events):
        """The next change ends like this. An event is a part, its type, a status and a reason."""
        self._failure = status, events

    def stacks(self):
        found = self.client("cloudformation").describe_stacks()["Stacks"]
        return {stack["StackName"]: stack["StackStatus"] for stack in found}

    def buckets(self):
        return [bucket["Name"] for bucket in self.client("s3").list_buckets()["Buckets"]]

    def machines(self):
        """The compute resources behind each queue."""
        client = self.client("batch")
        environments = client.describe_compute_environments()["computeEnvironments"]
        by_arn = {each["computeEnvironmentArn"]: each["computeResources"] for each in environments}
        return {
            queue["jobQueueName"]: by_arn[queue["computeEnvironmentOrder"][0]["computeEnvironment"]]
            for queue in client.describe_job_queues()["jobQueues"]
        }

    def _wrap_stacks(self, monkeypatch):
        def changing(name, verb):
            real = getattr(models.Stack, name)

            def change(stack, *arguments, **more):
                self.operations.append(verb)
                if self._failure:
                    self._fail(stack, verb)
                else:
                    real(stack, *arguments, **more)
                if verb != "DELETE":
                    self._ending[stack.stack_id] = [self.polls, stack.status]
                    stack.status = f"{verb}_IN_PROGRESS"

            monkeypatch.setattr(models.Stack, name, change)

        changing("create_resources", "CREATE")
        changing("update", "UPDATE")
        changing("delete", "DELETE")
        backend, parts = models.CloudFormationBackend, parsing.ResourceMap
        describe, delete_stack, delete_parts = (
            backend.describe_stacks,
            backend.delete_stack,
            parts.delete,
        )

        def polled(backend, name):
            stacks = describe(backend, name)
            for stack in stacks:
                if ending := self._ending.get(stack.stack_id):
                    self.on_poll()
                    ending[0] -= 1
                    if ending[0] < 0:
                        stack.status = self._ending.pop(stack.stack_id)[1]
            return stacks

        def deleting(backend, name):
            return (
                backend.get_stack(name).delete() if self._failure else delete_stack(backend, name)
            )

        def retaining(parts):
            for part in parts._resource_json_map.values():
                is_network = part["Type"].startswith("AWS::EC2::")  # moto cannot take one apart.
                if is_network or part.get("DeletionPolicy") == "RetainExceptOnCreate":
                    part["DeletionPolicy"] = "Retain"
            delete_parts(parts)

        monkeypatch.setattr(backend, "describe_stacks", polled)
        monkeypatch.setattr(backend, "delete_stack", deleting)
        monkeypatch.setattr(parts, "delete", retaining)

    def _fail(self, stack, verb):
        (stack.status, events), self._failure = self._failure, None
        if verb == "CREATE":
            stack.resource_map._resource_json_map = {}
        else:
            stack._add_stack_event(f"{verb}_IN_PROGRESS", "User Initiated")
        for part, kind, status, reason in events:
            event = models.Event(stack.stack_id, stack.name, part, "", kind, status, reason, None)
            stack.events.append(event)
        stack._add_stack_event(stack.status)


def _mend_policies(monkeypatch):
    def remove(part, account_id, region_name):
        del iam.iam_backends[account_id]["aws"].managed_policies[part.arn]

    def update(original_resource, **_):
        return original_resource

    monkeypatch.setattr(iam.ManagedPolicy, "delete", remove, raising=False)
    monkeypatch.setattr(iam.ManagedPolicy, "update_from_cloudformation_json", staticmethod(update))


def _mend_batch(monkeypatch):
    environment, queue = batch.ComputeEnvironment, batch.JobQueue
    create = environment.create_from_cloudformation_json

    def known(part):
        """moto knows the default instance types only by their older name."""
        part = copy.deepcopy(part)
        wanted = part["Properties"]["ComputeResources"]
        names = wanted["InstanceTypes"]
        wanted["InstanceTypes"] = [
            "optimal" if name == "default_x86_64" else name for name in names
        ]
        return part

    def create_environment(name, part, account_id, region_name, **more):
        iam = batch.batch_backends[account_id][region_name].iam_backend
        part = known(part)
        part["Properties"]["ServiceRole"] = next(iter(iam.roles.values())).arn
        return create(name, part, account_id, region_name, **more)

    def update_environment(original_resource, cloudformation_json, **_):
        old = original_resource
        wanted = known(cloudformation_json)["Properties"]["ComputeResources"]
        old.compute_resources = batch.lowercase_first_key(wanted)
        return old

    def update_queue(original_resource, cloudformation_json, **_):
        old = original_resource
        order = cloudformation_json["Properties"]["ComputeEnvironmentOrder"]
        old.env_order_json = [batch.lowercase_first_key(each) for each in order]
        return old

    def remover(table):
        def remove(part, account_id, region_name):
            del getattr(batch.batch_backends[account_id][region_name], table)[part.arn]

        return remove

    for kind, name, value in [
        (environment, "create_from_cloudformation_json", staticmethod(create_environment)),
        (environment, "update_from_cloudformation_json", staticmethod(update_environment)),
        (queue, "update_from_cloudformation_json", staticmethod(update_queue)),
        (environment, "delete", remover("_compute_environments")),
        (queue, "delete", remover("_job_queues")),
    ]:
        monkeypatch.setattr(kind, name, value, raising=False)
