"""AWS Batch's operations, on queues, definitions and jobs that move through its states."""

import copy
import threading
import time
import uuid
from collections import Counter, deque

from . import rules
from .rules import require
from .tasks import Task

STATES = ["SUBMITTED", "PENDING", "RUNNABLE", "STARTING", "RUNNING", "SUCCEEDED", "FAILED"]
ACCOUNT = "111122223333"
_ENDED = ("SUCCEEDED", "FAILED")


def _page(items, body, most, usual):
    size = body.get("maxResults", usual)
    require(1 <= size <= most, f"maxResults must be between 1 and {most}")
    first = int(body.get("nextToken", 0))
    more = {"nextToken": str(first + size)} if first + size < len(items) else {}
    return items[first : first + size], more


class Job:
    """A job, an array's parent, or one of its children."""

    def __init__(self, request, definition, queue, parent=None, index=None):
        self.request, self.definition, self.queue = request, definition, queue
        self.parent, self.index, self.children = parent, index, []
        self.id = f"{parent.id}:{index}" if parent else str(uuid.uuid4())
        self.is_fargate = rules.is_fargate(definition)
        self.status, self.said, self.task = "RUNNABLE", {}, None

    def variables(self):
        index = {"AWS_BATCH_JOB_ARRAY_INDEX": self.index} if self.parent else {}
        return {"AWS_BATCH_JOB_ID": self.id, "AWS_BATCH_JOB_ATTEMPT": 1} | index

    def properties(self):
        task = copy.deepcopy(rules.task_of(self.definition))
        for container in task["containers"]:
            override = dict(rules.overrides_of(self.request).get(container["name"], {}))
            added = override.pop("environment", [])
            container |= override | {"environment": container.get("environment", []) + added}
        return task

    def summary(self):
        summary = {"jobId": self.id, "jobName": self.request["jobName"], "status": self.status}
        if self.children:
            counts = Counter(child.status for child in self.children)
            if any(counts[state] for state in STATES[:5]):
                summary["status"] = "PENDING"
            elif counts["FAILED"]:
                summary |= {"status": "FAILED", "statusReason": "Array Child Job failed"}
            else:
                summary["status"] = "SUCCEEDED"
            summary["arrayProperties"] = {
                "size": len(self.children),
                "statusSummary": {state: counts[state] for state in STATES},
            }
        elif self.parent:
            summary["arrayProperties"] = {"index": self.index}
        return summary | self.said

    def detail(self):
        detail = self.summary() | {
            "jobQueue": self.queue["jobQueueArn"],
            "jobDefinition": self.definition["jobDefinitionArn"],
            "platformCapabilities": ["FARGATE" if self.is_fargate else "EC2"],
        }
        task = self.properties()
        for container, live in zip(
            task["containers"], self.task.containers if self.task else (), strict=False
        ):
            container |= live.report
            if self.status == "STARTING":
                container.pop("logStreamName", None)
        if "ecsProperties" in self.definition:
            return detail | {"ecsProperties": {"taskProperties": [task]}}
        return detail | {"container": task["containers"][0]}


class Batch:
    """Its queues are "main", "spot" and "fargate", each with a compute environment of that name."""

    def __init__(self, containers, url):
        self.containers, self.url = containers, url
        self.partition, self.region = "aws", "us-east-1"
        self.queues, self.environments, self.definitions, self.jobs = {}, {}, [], {}
        self.secrets, self.file_systems = {}, {}
        """Values by ARN; folders by the id of a file system or an access point."""
        self.streams = {"/aws/batch/job": {}}
        self.variables, self.machine_credentials, self.shared_paths = {}, {}, []
        self.slots = 4
        self.is_paused = False
        self.spawns_children = True
        """Without it, an array's parent is accepted and its children are never made."""
        self.fate = lambda job: None
        """Is asked as each job gets its machine. Text is the statusReason with which it fails."""
        self.lock = threading.RLock()
        self._waiting, self._threads = deque(), {}
        self._is_closed = threading.Event()
        for name, kind in {"main": "EC2", "spot": "SPOT", "fargate": "FARGATE"}.items():
            self.add_queue(name, kind)
        self._scheduler = threading.Thread(target=self._schedule, daemon=True)
        self._scheduler.start()

    def arn(self, resource, service="batch"):
        region = "" if service in ("iam", "sts") else self.region
        return f"arn:{self.partition}:{service}:{region}:{ACCOUNT}:{resource}"

    def add_queue(self, name, kind="EC2", **resources):
        state = {"state": "ENABLED", "status": "VALID"}
        machines = {} if "FARGATE" in kind else {"instanceTypes": ["optimal"], "desiredvCpus": 0}
        arn = self.arn(f"compute-environment/{name}")
        self.environments[name] = state | {
            "computeEnvironmentName": name,
            "computeEnvironmentArn": arn,
            "type": "MANAGED",
            "computeResources": {"type": kind, "maxvCpus": 256} | machines | resources,
        }
        self.queues[name] = state | {
            "jobQueueName": name,
            "jobQueueArn": self.arn(f"job-queue/{name}"),
            "priority": 1,
            "computeEnvironmentOrder": [{"order": 1, "computeEnvironment": arn}],
        }

    def with_status(self, *states):
        """The jobs in one of these, without arrays' parents."""
        with self.lock:
            return [job for job in self.jobs.values() if job.status in states and not job.children]

    def end(self, job, status, reason):
        with self.lock:
            job.status = status
            job.said["statusReason"] = reason

    def running(self, job):
        with self.lock:
            if job.status == "STARTING":
                job.status, job.said["startedAt"] = "RUNNING", int(time.time() * 1000)

    def open_stream(self, job, container, task):
        options = container.get("logConfiguration", {}).get("options", {})
        group = options.get("awslogs-group", "/aws/batch/job")
        if group not in self.streams:
            raise LookupError("CannotStartContainerError: The specified log group does not exist.")
        name = f"{job.definition['jobDefinitionName']}/{container['name']}/{task}"
        return name, self.streams[group].setdefault(name, [])

    def close(self):
        self._is_closed.set()
        self._scheduler.join()
        for job, thread in list(self._threads.items()):
            job.task.stop("The test is over", abruptly=True)
            thread.join()

    def _environments_of(self, queue):
        order = queue["computeEnvironmentOrder"]
        return [self.environments[each["computeEnvironment"].rpartition("/")[2]] for each in order]

    def _has_machine(self, job):
        vcpus = rules.total(rules.task_of(job.definition), "VCPU")
        return any(
            (each["state"], each["status"]) == ("ENABLED", "VALID")
            and each["computeResources"]["maxvCpus"] >= vcpus
            for each in self._environments_of(job.queue)
        )

    def _schedule(self):
        while not self._is_closed.wait(0.02):
            with self.lock:
                for job in self._threads:
                    timeout = job.request.get("timeout") or job.definition.get("timeout")
                    age = time.time() - job.said.get("startedAt", float("inf")) / 1000
                    if timeout and age > timeout["attemptDurationSeconds"]:
                        job.task.stop("Job attempt duration exceeded timeout")
                for _ in range(0 if self.is_paused else len(self._waiting)):
                    if len(self._threads) < self.slots:
                        self._place(self._waiting.popleft())

    def _place(self, job):
        if job.status != "RUNNABLE":
            return
        if not self._has_machine(job):
            self._waiting.append(job)
        elif rules.override_size(job.properties()) > 8192:
            self.end(job, "FAILED", "Container Overrides length must be at most 8192")
        elif reason := self.fate(job):
            self.end(job, "FAILED", reason)
        else:
            job.status, job.task = "STARTING", Task(self, job, job.properties())
            self._threads[job] = threading.Thread(target=self._run, args=(job,), daemon=True)
            self._threads[job].start()

    def _run(self, job):
        # A task that was told to stop, and ends with 0, counts as a success on Fargate Spot only.
        has_succeeded = job.task.run() and job.task.reason.startswith(("Essential", "Your Spot"))
        with self.lock:
            self.end(job, "SUCCEEDED" if has_succeeded else "FAILED", job.task.reason)
            del self._threads[job]

    def _queue(self, name):
        queue = self.queues.get(name.rpartition("/")[2])
        require(queue, f"JobQueue {name} not found.")
        return queue

    def RegisterJobDefinition(self, body):
        rules.check_definition(body)
        name = body["jobDefinitionName"]
        revision = 1 + sum(each["jobDefinitionName"] == name for each in self.definitions)
        arn = self.arn(f"job-definition/{name}:{revision}")
        answer = {"jobDefinitionName": name, "jobDefinitionArn": arn, "revision": revision}
        self.definitions.append(body | answer | {"status": "ACTIVE"})
        return answer

    def DescribeJobDefinitions(self, body):
        asked = {name: body[name] for name in ("jobDefinitionName", "status") if name in body}
        found = [each for each in reversed(self.definitions) if asked.items() <= each.items()]
        found, more = _page(found, body, 100, 100)
        return {"jobDefinitions": found} | more

    def _described(self, known, names):
        require(len(names) <= 100, "Up to 100 can be described")
        return [known[n] for name in names or known if (n := name.rpartition("/")[2]) in known]

    def DescribeJobQueues(self, body):
        return {"jobQueues": self._described(self.queues, body.get("jobQueues", ()))}

    def DescribeComputeEnvironments(self, body):
        names = body.get("computeEnvironments", ())
        return {"computeEnvironments": self._described(self.environments, names)}

    def SubmitJob(self, body):
        name, queue = body["jobDefinition"], self._queue(body["jobQueue"])
        active = [
            each
            for each in self.definitions
            if name in (each["jobDefinitionArn"], each["jobDefinitionName"])
            and each["status"] == "ACTIVE"
        ]
        require(active, f"JobDefinition {name} not found or not in ACTIVE status.")
        kinds = [each["computeResources"]["type"] for each in self._environments_of(queue)]
        rules.check_submission(body, active[-1], queue, "FARGATE" in kinds[0])
        job = Job(body, active[-1], queue)
        size = body.get("arrayProperties", {}).get("size", 0)
        size *= self.spawns_children
        job.children = [Job(body, active[-1], queue, job, index) for index in range(size)]
        self.jobs |= {each.id: each for each in (job, *job.children)}
        self._waiting += job.children or [job]
        return {"jobArn": self.arn(f"job/{job.id}"), "jobName": body["jobName"], "jobId": job.id}

    def DescribeJobs(self, body):
        require(0 < len(body["jobs"]) <= 100, "Give 1 to 100 jobs")
        return {"jobs": [self.jobs[id].detail() for id in body["jobs"][::-1] if id in self.jobs]}

    def ListJobs(self, body):
        require(("jobQueue" in body) != ("arrayJobId" in body), "Give a queue or an array")
        if "arrayJobId" in body:
            require(body["arrayJobId"] in self.jobs, "The array job does not exist")
            jobs = self.jobs[body["arrayJobId"]].children
        else:
            queue = self._queue(body["jobQueue"])
            jobs = [job for job in self.jobs.values() if job.queue is queue and not job.parent]
        if filters := body.get("filters"):
            require([each["name"] for each in filters] == ["JOB_NAME"], "Give one filter")
            start, star, _ = filters[0]["values"][0].lower().partition("*")
            names = {job: job.request["jobName"].lower() for job in jobs if not job.parent}
            jobs = [
                j for j, name in names.items() if name.startswith(start) and (star or name == start)
            ]
        else:
            status = body.get("jobStatus", "RUNNING")
            jobs = [
                j for j in jobs if (j.summary()["status"] if j.children else j.status) == status
            ]
        jobs, more = _page(jobs, body, 100 if filters else 1000, 100)
        return {"jobSummaryList": [job.summary() for job in jobs]} | more

    def TerminateJob(self, body):
        require(body["reason"], "reason is required")
        parent = self.jobs.get(body["jobId"])
        for job in [parent, *parent.children] if parent else ():
            if job.children:
                job.said["isTerminated"] = True
            elif job.status == "RUNNABLE":
                job.said["isCancelled"] = True
                self.end(job, "FAILED", body["reason"])
            elif job.status not in _ENDED:
                job.said["isTerminated"] = True
                if job.task:
                    job.task.stop(body["reason"])
        return {}

    def TerminateJobs(self, body):
        require(0 < len(body["jobs"]) <= 50, "Give 1 to 50 jobs")
        for id in body["jobs"]:
            self.TerminateJob({"jobId": id, "reason": body["reason"]})
        return {"successful": body["jobs"], "errors": []}
