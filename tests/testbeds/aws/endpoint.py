"""The fake's one port. Requests are checked against botocore's models before they are served."""

import json
import re
import time
from collections import deque
from functools import cache
from urllib.parse import parse_qsl

from testbeds.buckets import KEY, SECRET, Answer, Relay

from .batch import ACCOUNT, Batch
from .rules import Fault, require, task_of

_EVENTS_A_PAGE = 3
_SUBMITS_A_SECOND = 50


@cache
def _model(service):
    import botocore.session

    return botocore.session.Session().get_service_model(service)


def _check_enums(shape, value):
    """botocore's own validation leaves them out."""
    if shape.type_name == "structure":
        for name, member in value.items():
            _check_enums(shape.members[name], member)
    elif shape.type_name == "list":
        for item in value:
            _check_enums(shape.member, item)
    elif allowed := getattr(shape, "enum", None):
        require(value in allowed, f"{value} is not one of {allowed}")


def validate(service, operation, body):
    from botocore.validate import ParamValidator

    shape = _model(service).operation_model(operation).input_shape
    report = ParamValidator().validate(body, shape)
    require(not report.has_errors(), report.generate_report())
    _check_enums(shape, body)


def _json(body, status=200, **headers):
    return Answer(status, {"content-type": "application/json"} | headers, json.dumps(body).encode())


def _xml(text, status=200):
    return Answer(status, {"content-type": "text/xml"}, text.encode())


def _parse(request):
    """Its service, operation and parameters."""
    service = re.search(r"/(\w+)/aws4_request", request.headers["authorization"])[1]
    if service in ("sts", "iam"):
        body = dict(parse_qsl(request.body.decode()))
        del body["Version"]
        return service, body.pop("Action"), body
    name = request.headers.get("x-amz-target", request.path).replace("/", ".").rpartition(".")[2]
    [operation] = [each for each in _model(service).operation_names if each.lower() == name.lower()]
    return service, operation, json.loads(request.body)


class FakeAws:
    def __init__(self, containers, bucket, project):
        self.bucket, self._project = bucket, project
        self.relay = Relay(self._serve)
        self.batch = batch = Batch(containers, self.relay.url)
        self.calls = []
        """Each request's operation and parameters."""
        self.allowed = None
        """The actions that the caller may use, as in "batch:SubmitJob". None allows all."""
        self.is_expired = False
        self.roles = {"job": "ecs-tasks.amazonaws.com", "execution": "ecs-tasks.amazonaws.com"}
        """Each with the service that it trusts."""
        self._mishaps, self._submits = [], deque([0.0], _SUBMITS_A_SECOND)
        services = ("BATCH", "CLOUDWATCH_LOGS", "STS", "IAM")
        self.endpoints = {f"AWS_ENDPOINT_URL_{name}": self.relay.url for name in services}
        project.ledger_file.touch()
        batch.shared_paths += project.variables.values()
        batch.variables |= project.variables | {
            "AWS_ENDPOINT_URL": self.relay.url,
            "AWS_ENDPOINT_URL_S3": bucket.relay.url,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        batch.machine_credentials = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.batch.close()
        self.relay.__exit__()

    def target(self, **settings):
        """The text of a target for it. A setting of None is left out."""
        usual = {
            "backend": "aws-batch",
            "region": self.batch.region,
            "queue": "main",
            "workdir": self.bucket / "work",
            "job_role": "job",
            "execution_role": "execution",
            "image": "busybox",
            "poll_interval": "0.2s",
            "gather": "0.2s",
        }
        given = (usual | settings).items()
        return "".join(f"{name} = {json.dumps(v)}\n" for name, v in given if v is not None)

    def configure(self, **settings):
        text = f'default = "aws"\n[targets.aws]\n{self.target(**settings)}'
        self._project.write("batchyard.toml", text)

    def sent(self, operation):
        return [body for name, body in self.calls if name == operation]

    def count(self, operation):
        return len(self.sent(operation))

    def on(self, operation, act, times=1):
        """Have `act(serve)` answer: with what `serve()` gives, with a `Fault`, or with None."""
        self._mishaps += [(operation, act)] * times

    def fail(self, operation, fault, times=1):
        def act(serve):
            raise fault

        self.on(operation, act, times)

    def throttle(self, operation, times=1):
        self.fail(operation, Fault("Too Many Requests", "TooManyRequestsException", 429), times)

    def _serve(self, request):
        if request.method == "GET":
            return self._serve_task(request.path)
        service, operation, body = _parse(request)

        def serve():
            self._authorise(service, operation, body)
            validate(service, operation, body)
            with self.batch.lock:
                answer = getattr(self.batch if service == "batch" else self, operation)(body)
                if service in ("batch", "logs"):
                    return _json(answer)
            result = f"<{operation}Result>{answer}</{operation}Result>"
            return _xml(f"<{operation}Response>{result}</{operation}Response>")

        with self.batch.lock:
            self.calls.append((operation, body))
            if mishap := next((each for each in self._mishaps if each[0] == operation), None):
                self._mishaps.remove(mishap)
        try:
            return mishap[1](serve) if mishap else serve()
        except Fault as fault:
            if service in ("sts", "iam"):
                code = fault.code.removesuffix("Exception")
                error = f"<Error><Code>{code}</Code><Message>{fault}</Message></Error>"
                return _xml(f"<ErrorResponse>{error}</ErrorResponse>", fault.status)
            said = {"__type": fault.code, "message": str(fault)}
            return _json(said, fault.status, **{"x-amzn-errortype": fault.code})

    def _authorise(self, service, operation, body):
        if self.is_expired:
            message = "The security token included in the request is expired"
            raise Fault(message, "ExpiredTokenException", 403)
        actions = {f"{service}:{operation}".replace("TerminateJobs", "TerminateJob")}
        actions |= {"batch:TagResource"} if body.get("tags") else set()
        if operation == "RegisterJobDefinition":
            if task_of(body).keys() & {"taskRoleArn", "executionRoleArn"}:
                actions.add("iam:PassRole")
        for action in sorted(actions - {"sts:GetCallerIdentity"}):
            if self.allowed is not None and action not in self.allowed:
                message = f"User: {self._user()} is not authorized to perform: {action}"
                raise Fault(message, "AccessDeniedException", 403)
        if operation == "SubmitJob":
            now = time.monotonic()
            if len(self._submits) == _SUBMITS_A_SECOND and now < self._submits[0] + 1:
                raise Fault("Too Many Requests", "TooManyRequestsException", 429)
            self._submits.append(now)

    def _serve_task(self, path):
        """What ECS offers a container."""
        if path == "/credentials":
            keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": None}
            return _json(keys | {"Expiration": "2999-01-01T00:00:00Z"})
        for job in self.batch.with_status("STARTING", "RUNNING"):
            if job.task and path == f"/v4/{job.task.id}/task":
                return _json(job.task.metadata())
        return Answer(404)

    def _user(self):
        return self.batch.arn("user/ada", "iam")

    def GetCallerIdentity(self, body):
        return f"<Arn>{self._user()}</Arn><Account>{ACCOUNT}</Account>"

    def GetRole(self, body):
        if (name := body["RoleName"]) not in self.roles:
            raise Fault(f"The role with name {name} cannot be found.", "NoSuchEntity", 404)
        trust = {"Effect": "Allow", "Principal": {"Service": self.roles[name]}}
        policy = json.dumps({"Statement": [trust | {"Action": "sts:AssumeRole"}]})
        return (
            f"<Role><Arn>{self.batch.arn(f'role/{name}', 'iam')}</Arn>"
            f"<AssumeRolePolicyDocument>{policy}</AssumeRolePolicyDocument></Role>"
        )

    def CreateLogGroup(self, body):
        if body["logGroupName"] in self.batch.streams:
            raise Fault("The specified log group already exists", "ResourceAlreadyExistsException")
        self.batch.streams[body["logGroupName"]] = {}
        return {}

    def GetLogEvents(self, body):
        """Every other page is empty, and only an unchanged token says that there is no more."""
        streams = self.batch.streams.get(body["logGroupName"])
        if streams is None or body["logStreamName"] not in streams:
            missing = "group" if streams is None else "stream"
            raise Fault(f"The specified log {missing} does not exist.", "ResourceNotFoundException")
        events = streams[body["logStreamName"]]
        start = 0 if body.get("startFromHead") else max(len(events) - _EVENTS_A_PAGE, 0)
        kind, _, at = body.get("nextToken", f"f/{start}").partition("/")
        page = events[int(at) : int(at) + _EVENTS_A_PAGE]
        if kind == "e" and page:
            return {"events": [], "nextForwardToken": f"f/{at}"}
        return {
            "events": page,
            "nextForwardToken": f"{'e' if page else kind}/{int(at) + len(page)}",
        }
