"""The fake's jobs and tasks, the calls that show them, and the mishaps that a test can order."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
import uuid
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from google.cloud import batch_v1 as api
from google.longrunning.operations_pb2 import GetOperationRequest, Operation
from google.protobuf.empty_pb2 import Empty

from support import wait_for
from testbeds.buckets import Answer, Relay

from . import rules
from .machines import UNCLASSIFIED, Machine, Unfit
from .server import Fault

PROJECT_NUMBER = "123456789012"
TOKEN = "token-of-the-vm"
DELAY = (
    "Quota checking process decides to delay scheduling for the job j-1 due to inadequate quotas "
    "[Quota: SSD_TOTAL_GB, limit: 500, usage: 480, wanted: 30.]."
)
QUOTA = (
    "VM in Managed Instance Group meets error: Batch Error: code - CODE_GCE_QUOTA_EXCEEDED, "
    "description - error count is 1, latest message example: Instance 'vm' creation failed: "
    "Quota 'CPUS' exceeded.  Limit: 24.0 in region us-central1."
)
_ENDS = ("SUCCEEDED", "FAILED", "CANCELLED")
_STOPPED = -1


class Task:
    def __init__(self, job, index):
        self.index, self.state, self.retries, self.events = index, "PENDING", 0, []
        self.halt = None
        """Set to an exit code, such as 50001, to end its execution with that at once."""
        self.log_file = f"{job.fake.folder}/{job.message.uid}-{index}.log"
        self.name = f"{job.message.name}/taskGroups/group0/tasks/{index}"

    @property
    def log(self):
        return Path(self.log_file).read_text() if os.path.exists(self.log_file) else ""

    def move(self, state, machine=None, code=None):
        words = f"Task state is updated from {self.state} to {state}"
        words += f" on {machine.name}" if machine else ""
        event = {"type_": "STATUS_CHANGED", "task_state": state, "description": words}
        if code is not None:
            event["description"] += f" with exit code {code}."
            event["task_execution"] = {"exit_code": code}
        self.events.append(event)
        self.state = state

    def tell(self, runnable, index, code=None):
        """A runnable with a display name has an event when it starts, and one when it ends."""
        if runnable.display_name and self.halt is None:
            kind = runnable.WhichOneof("executable")
            what = "started" if code is None else f"finished with exit code {code}"
            words = f"{kind} at index #{index} with display name [{runnable.display_name}] {what}."
            self.events.append({"type_": "RUNNABLE_EVENT", "description": words})

    def shown(self):
        status = {"state": self.state, "status_events": list(self.events)}
        return api.Task.pb()(name=self.name, status=status)


class Job:
    def __init__(self, fake, request):
        self.fake, self.id = fake, request.job_id or f"job-{uuid.uuid4()}"
        self.message, self.group = request.job, request.job.task_groups[0]
        region = request.parent.rpartition("/")[2]
        self.message.name = f"projects/{PROJECT_NUMBER}/locations/{region}/jobs/{self.id}"
        self.message.uid = f"{self.id[:20]}-{uuid.uuid4()}"
        self.message.create_time.GetCurrentTime()
        self.group.name = f"{self.message.name}/taskGroups/group0"
        count = len(self.group.task_environments) or self.group.task_count or 1
        self.tasks = [Task(self, index) for index in range(count)]
        self.state, self.events, self.machines = "QUEUED", [], []
        self.variables = {name: os.environ[name] for name in fake.passed_on if name in os.environ}
        self.variables |= {"GCE_METADATA_HOST": fake.web.url.removeprefix("http://")}
        self.variables |= {"GCE_METADATA_IP": self.variables["GCE_METADATA_HOST"]}
        ledger = self.variables.get("LEDGER")
        self.shared_folders = [os.path.dirname(ledger)] if ledger else []
        self._pending, self._end = deque(self.tasks), None
        self.thread = threading.Thread(target=self._live, daemon=True)

    def wait(self):
        wait_for(lambda: self.state in _ENDS, 240)
        return self.state

    def note(self, description, kind="OPERATIONAL_INFO"):
        self.events.append({"type_": kind, "description": description})

    def _move(self, state, cause=""):
        words = f"Job state is set from {self.state} to {state} for job {self.message.name}."
        self.note(words + cause, "STATUS_CHANGED")
        self.state = state

    def stop(self, end, meanwhile=None, cause=""):
        with self.fake.lock:
            if not self._end and self.state not in _ENDS:
                self._end = (end, cause)
                for task in self.tasks:
                    task.halt = _STOPPED
                if meanwhile:
                    self._move(meanwhile)

    def _live(self):
        fake = self.fake
        while fake.is_paused and not self._end:
            time.sleep(0.02)
        self._advance("QUEUED", "SCHEDULED")
        if fake.shortage:
            self.note(fake.shortage)
        while fake.shortage and not self._end:
            time.sleep(0.02)
        if fake.fatal_error:
            self.note(f"Job gets non-retryable information {fake.fatal_error}")
            self.stop("FAILED")
        slots = min(self.group.parallelism or fake.most_at_once, fake.most_at_once, len(self.tasks))
        each = self.group.task_count_per_node or 1
        with ThreadPoolExecutor(slots) as pool:
            workers = []
            for slot in range(slots):
                if slot % each == 0 and not self._end:
                    self._boot()
                workers += [] if self._end else [pool.submit(self._work, self.machines[-1])]
        with fake.lock:
            fake.crashes += filter(None, (worker.exception() for worker in workers))
            failed = [task for task in self.tasks if task.state == "FAILED"]
            end, cause = self._end or ("FAILED" if failed else "SUCCEEDED", "")
            if end == "FAILED" and failed:
                cause = (
                    f"Job failed due to task failure. Specifically, task with index "
                    f"{failed[0].index} failed due to the following task event: "
                    f'"{failed[0].events[-1]["description"]}"'
                )
            for task in self._pending:
                task.state = "UNEXECUTED"
            self._move(end, cause)

    def _advance(self, before, after):
        with self.fake.lock:
            if self.state == before and not self._end:
                self._move(after)

    def _boot(self):
        self.machines.append(Machine(self.fake, self))
        try:
            self.machines[-1].boot()
        except Unfit as error:
            self.note(f"Job gets non-retryable information Batch Error: {error}")
            self.stop("FAILED")

    def _work(self, machine):
        while True:
            with self.fake.lock:
                if self._end or not self._pending:
                    return
                task = self._pending.popleft()
                task.move("ASSIGNED", machine)
                task.move("RUNNING", machine)
                self._advance("SCHEDULED", "RUNNING")
            code = UNCLASSIFIED
            try:
                code = self.fake.before_task(task) or machine.run(task)
            finally:
                self._settle(task, machine, code)
            while code and self.fake.is_paused and not self._end:
                time.sleep(0.02)

    def _settle(self, task, machine, code):
        spec = self.group.task_spec
        may_retry = task.retries < spec.max_retry_count
        for policy in spec.lifecycle_policies:
            is_listed = code in policy.action_condition.exit_codes
            may_retry &= is_listed == (policy.action == policy.RETRY_TASK)
        with self.fake.lock:
            if code == _STOPPED:
                return  # Nothing says what the real service does, so its state stays RUNNING.
            if not code:
                task.move("SUCCEEDED", machine)
            elif may_retry and not self._end:
                task.move("PENDING", machine, code)
                task.retries, task.halt = task.retries + 1, None
                self._pending.append(task)
            else:
                task.move("FAILED", machine, code)
                if self.fake.failure_stops_siblings:
                    self.stop("FAILED")

    def shown(self):
        job = api.Job.pb()()
        job.CopyFrom(self.message)
        counts = {"group0": {"counts": Counter(task.state for task in self.tasks)}}
        status = {"state": self.state, "status_events": self.events, "task_groups": counts}
        job.status.CopyFrom(api.JobStatus.pb()(**status))
        return job


class FakeBatch:
    """Calls are sabotaged through `fail`, `hold` and `mend`; all else through the attributes."""

    def __init__(self, server, containers):
        self.server, self.containers, self.url = server, containers, server.url
        self.fail, self.hold, self.mend = server.fail, server.hold, server.mend
        self.requests = server.requests
        self.jobs = {}
        """By id."""
        self.projects = None
        """Those that exist. None for all."""
        self.lacking = set()
        """Permissions that the caller does not have."""
        self.secrets, self.exports, self.images = {}, {}, {}
        """Values by version's name; folders by "SERVER:/export"; stand-ins by image's name."""
        self.subnetworks = {"default": "default"}
        """The network of each."""
        self.is_paused = False
        """Jobs stay QUEUED, and tasks that are to be retried stay PENDING."""
        self.shortage = ""
        """An event such as `QUOTA`. While there is one, jobs stay SCHEDULED."""
        self.fatal_error = ""
        """An event with which jobs fail before they have a VM."""
        self.passed_on = {"STORAGE_EMULATOR_HOST", "PUBSUB_EMULATOR_HOST", "LEDGER", "GATES"}
        """The test's variables that tasks get. Without the first, they ask for a token."""
        self.failure_stops_siblings = False
        self.before_task = lambda task: None
        """May return an exit code, with which the task then fails before it runs anything."""
        self.most_at_once, self.page_size = 4, 500
        self.lock, self.crashes = threading.RLock(), []
        self.podman_variables = containers.env | {"HOME": os.environ.get("HOME", "/")}
        self._by_request, self._operations, self._all, self._pulled = {}, {}, [], set()
        self._pulling = threading.Lock()

    def __enter__(self):
        self.folder = tempfile.mkdtemp(prefix="google-batch-")
        self.web = Relay(self._serve_web)
        methods = {
            "CreateJob": self._create,
            "GetJob": lambda request: self._job(request.name, "batch.jobs.get").shown(),
            "ListJobs": self._list_jobs,
            "CancelJob": self._cancel,
            "DeleteJob": self._delete,
            "GetTask": self._get_task,
            "ListTasks": self._list_tasks,
        }
        self.server.add(
            "google.cloud.batch.v1.BatchService",
            {
                name: (getattr(api, f"{name}Request").pb(), self._locked(function))
                for name, function in methods.items()
            },
        )
        operations = {"GetOperation": (GetOperationRequest, lambda r: self._operations[r.name]())}
        self.server.add("google.longrunning.Operations", operations)
        return self

    def __exit__(self, *_):
        self.fail("any")
        for job in self._all:
            job.stop("CANCELLED")
        for job in self._all:
            job.thread.join()
        self.web.__exit__()
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.crashes:
            raise self.crashes[0]

    def _locked(self, function):
        def call(request):
            with self.lock:
                return function(request)

        return call

    def _serve_web(self, request):
        """A VM's metadata server, and Resource Manager's test of permissions."""
        if request.path.endswith(":testIamPermissions"):
            held = [p for p in json.loads(request.body)["permissions"] if p not in self.lacking]
            return Answer(200, {}, json.dumps({"permissions": held} if held else {}).encode())
        flavor = {"metadata-flavor": "Google", "content-type": "application/json"}
        if request.headers.get("metadata-flavor") != "Google":
            return Answer(403, flavor)
        path = request.path.partition("?")[0]
        if path == "/computeMetadata/v1/instance/service-accounts/default/token":
            token = {"access_token": TOKEN, "expires_in": 3599, "token_type": "Bearer"}
            return Answer(200, flavor, json.dumps(token).encode())
        return Answer(200 if path == "/" else 404, flavor)

    def pull(self, image):
        """Only from the registry on loopback. Returns its full name."""
        name = image if "/" in image else f"docker.io/library/{image}"
        if not self.containers.serves(name):
            raise Unfit(f"cannot pull {image}: name a stand-in for it in `images`")
        with self._pulling:
            if image not in self._pulled:
                command = ["podman", "pull", "--quiet", name]
                done = subprocess.run(command, env=self.podman_variables, capture_output=True)
                if done.returncode:
                    raise Unfit(done.stderr.decode())
                self._pulled.add(image)
        return name

    def _admit(self, name, permission):
        if not (match := re.match(r"projects/([^/]+)/locations/[^/]+(/|$)", name)):
            raise Fault("INVALID_ARGUMENT", f'"{name}" is no valid name')
        if self.projects is not None and match[1] not in (*self.projects, PROJECT_NUMBER):
            raise Fault("PERMISSION_DENIED", f"Permission denied on resource project {match[1]}.")
        if permission in self.lacking:
            raise Fault("PERMISSION_DENIED", f"Permission '{permission}' denied on '{name}'")

    def _job(self, name, permission):
        self._admit(name, permission)
        _, _, _, region, _, id, *_ = name.split("/")
        if id not in self.jobs or f"/locations/{region}/" not in self.jobs[id].message.name:
            raise Fault("NOT_FOUND", f"Resource '{name}' was not found")
        return self.jobs[id]

    def _create(self, request):
        self._admit(request.parent, "batch.jobs.create")
        rules.check(request)
        if earlier := self._by_request.get(request.request_id or None):
            return earlier.shown()
        if request.job_id in self.jobs:
            raise Fault("ALREADY_EXISTS", f"Resource '{request.job_id}' already exists")
        job = Job(self, type(request).FromString(request.SerializeToString()))
        self.jobs[job.id] = self._by_request[request.request_id] = job
        self._all.append(job)
        job.thread.start()
        return job.shown()

    def _page(self, request, items):
        start = int(request.page_token or 0)
        end = start + min(request.page_size or 100, self.page_size)
        return [item.shown() for item in items[start:end]], str(end) if end < len(items) else ""

    def _list_jobs(self, request):
        self._admit(request.parent, "batch.jobs.list")
        region = request.parent.rpartition("/")[2]
        jobs = [job for job in self.jobs.values() if f"/{region}/" in job.message.name]
        for term in filter(None, request.filter.split(" AND ")):
            if not (match := re.fullmatch(r'(?:labels\.([\w-]+)|status\.state)="(.*)"', term)):
                raise Fault("INVALID_ARGUMENT", f"invalid list filter: {term}")
            label, value = match.groups()
            jobs = [j for j in jobs if value == (j.message.labels.get(label) if label else j.state)]
        shown, token = self._page(request, jobs)
        return api.ListJobsResponse.pb()(jobs=shown, next_page_token=token)

    def _list_tasks(self, request):
        job = self._job(request.parent, "batch.tasks.list")
        if not request.parent.endswith("/taskGroups/group0"):
            raise Fault("NOT_FOUND", f"Resource '{request.parent}' was not found")
        # A job that never had a VM may have no tasks, and they come in the order of their names.
        tasks = sorted(job.tasks, key=lambda task: task.name) if job.machines else []
        tasks = [task for task in tasks if request.filter in ("", f"State={task.state}")]
        shown, token = self._page(request, tasks)
        return api.ListTasksResponse.pb()(tasks=shown, next_page_token=token)

    def _get_task(self, request):
        job, index = self._job(request.name, "batch.tasks.get"), request.name.rpartition("/")[2]
        if not (job.machines and index.isdecimal() and int(index) < len(job.tasks)):
            raise Fault("NOT_FOUND", f"Resource '{request.name}' was not found")
        return job.tasks[int(index)].shown()

    def _operation(self, is_done, response):
        name = f"projects/{PROJECT_NUMBER}/locations/any/operations/operation-{uuid.uuid4()}"

        def shown():
            operation = Operation(name=name, done=is_done())
            if operation.done:
                operation.response.Pack(response)
            return operation

        self._operations[name] = shown
        return shown()

    def _cancel(self, request):
        job = self._job(request.name, "batch.jobs.delete")
        if job.state in ("SUCCEEDED", "FAILED"):
            raise Fault("FAILED_PRECONDITION", f"a job in state {job.state} cannot be cancelled")
        job.stop("CANCELLED", "CANCELLATION_IN_PROGRESS")
        return self._operation(lambda: job.state in _ENDS, api.CancelJobResponse.pb()())

    def _delete(self, request):
        job = self._job(request.name, "batch.jobs.delete")
        job.stop("CANCELLED", "DELETION_IN_PROGRESS")

        def erase():
            job.thread.join()
            with self.lock:
                self.jobs.pop(job.id, None)

        threading.Thread(target=erase, daemon=True).start()
        return self._operation(lambda: job.id not in self.jobs, Empty())
