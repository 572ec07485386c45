"""Runs the containers of one job in podman, as ECS would: entrypoints, limits and volumes."""

import os
import shutil
import subprocess
import threading
import time
import uuid
from collections import defaultdict
from weakref import WeakKeyDictionary

from .rules import asked

_STOP_TIMEOUT = 30
_PULLS = WeakKeyDictionary()


class Container:
    def __init__(self, properties, task):
        self.properties, self.name = properties, properties["name"]
        self.id = f"{task.id}-{self.name}"
        self.status = "PENDING"
        self.report = {}
        """What Batch says of it: exitCode, reason and logStreamName."""


class Task:
    """`properties` are those of `ecsProperties`, with the job's overrides applied."""

    def __init__(self, batch, job, properties):
        self.id = uuid.uuid4().hex
        self.batch, self.job, self.properties = batch, job, properties
        self.containers = [Container(each, self) for each in properties["containers"]]
        self.reason = None
        self._bed = batch.containers
        self._folder = self._bed.folder / "tasks" / self.id
        self._must_stop = threading.Event()
        self._is_abrupt = False
        # The engine's own processes must not bear the mark by which a project ends all of its.
        self._env = {n: v for n, v in os.environ.items() if n != "LEDGER"} | self._bed.env

    def stop(self, reason, abruptly=False):
        """TERM and later KILL; or `abruptly`, as when the machine is gone."""
        self.reason = self.reason or reason
        self._is_abrupt |= abruptly
        self._must_stop.set()

    def kill(self, name):
        """End one container from outside."""
        self._podman("kill", f"{self.id}-{name}")

    def metadata(self):
        listing = [
            {"Name": each.name, "KnownStatus": each.status, "Image": each.properties["image"]}
            | ({"ExitCode": each.report["exitCode"]} if "exitCode" in each.report else {})
            for each in self.containers
        ]
        return {"TaskARN": self.batch.arn(f"task/{self.id}", "ecs"), "Containers": listing}

    def run(self):
        """Returns whether it succeeded."""
        threads = [threading.Thread(target=self._live, args=(c,)) for c in self.containers]
        for thread in threads:
            thread.start()
        self._must_stop.wait()
        deadline = time.monotonic() + _STOP_TIMEOUT
        told = set()
        while alive := [thread for thread in threads if thread.is_alive()]:
            is_final = self._is_abrupt or time.monotonic() > deadline
            for each in self.containers:
                if each.status == "RUNNING" and (is_final or each.id not in told):
                    # This fails while podman is still making the container.
                    signal = f"--signal={'KILL' if is_final else 'TERM'}"
                    if not self._podman("kill", signal, each.id).returncode:
                        told.add(each.id)
            alive[0].join(0.1)
        shutil.rmtree(self._folder, ignore_errors=True)
        for each in self.containers if self._is_abrupt else ():
            each.report.pop("exitCode", None)
        essential = [c for c in self.containers if c.properties.get("essential", True)]
        return all(each.report.get("exitCode") == 0 for each in essential)

    def _podman(self, *arguments):
        return subprocess.run(["podman", *arguments], env=self._env, capture_output=True, text=True)

    def _live(self, container):
        try:
            self._run(container, self._pull(container.properties["image"]))
        except LookupError as error:
            container.report["reason"] = error.args[0]
        finally:
            container.status = "STOPPED"
            has_run = "exitCode" in container.report
            # Fargate starts no task unless it can start all of its containers.
            if container.properties.get("essential", True) or (self.job.is_fargate and not has_run):
                self.stop(
                    "Essential container in task exited" if has_run else "Task failed to start"
                )
            self._note_running()

    def _note_running(self):
        if all(each.status != "PENDING" for each in self.containers) and not self.reason:
            self.batch.running(self.job)

    def _pull(self, image):
        image = image if "/" in image else f"docker.io/library/{image}"
        if not self._bed.serves(image):
            raise LookupError(f"CannotPullContainerError: no route to the registry of {image}")
        pull = _PULLS.setdefault(self._bed, defaultdict(lambda: {"lock": threading.Lock()}))[image]
        with pull["lock"]:
            if "done" not in pull:
                if (done := self._podman("pull", "--quiet", image)).returncode:
                    raise LookupError(f"CannotPullContainerError: {done.stderr.strip()}"[:255])
                pull["done"] = True
        return image

    def _volume(self, name):
        [volume] = [each for each in self.properties["volumes"] if each["name"] == name]
        if not (efs := volume.get("efsVolumeConfiguration")):
            # As Docker makes it: only root may write there.
            (self._folder / name).mkdir(0o755, parents=True, exist_ok=True)
            return self._folder / name
        point = efs.get("authorizationConfig", {}).get("accessPointId")
        if folder := self.batch.file_systems.get(point or efs["fileSystemId"]):
            return f"{folder}/{efs.get('rootDirectory', '')}"
        raise LookupError(
            'ResourceInitializationError: failed to invoke EFS utils commands: Failed to resolve "fs-'
        )

    def _variables(self, container):
        properties, batch = container.properties, self.batch
        variables = batch.variables | self.job.variables()
        if not properties.get("essential", True):
            variables.pop("AWS_BATCH_JOB_ARRAY_INDEX", None)  # No source says that it gets one.
        variables["ECS_CONTAINER_METADATA_URI_V4"] = f"{batch.url}/v4/{self.id}"
        if "taskRoleArn" in self.properties:
            variables["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{batch.url}/credentials"
        else:
            variables |= batch.machine_credentials
        if self.job.is_fargate:
            variables |= {"AWS_REGION": batch.region, "AWS_DEFAULT_REGION": batch.region}
        variables |= {each["name"]: each["value"] for each in properties.get("environment", ())}
        for secret in properties.get("secrets", ()):
            if secret["valueFrom"] not in batch.secrets:
                raise LookupError(
                    "ResourceInitializationError: unable to pull secrets or registry auth: "
                    f"failed to fetch secret {secret['valueFrom']}: ResourceNotFoundException"
                )
            variables[secret["name"]] = batch.secrets[secret["valueFrom"]]
        return variables

    def _command(self, container, image):
        properties = container.properties
        memory = f"{asked(properties, 'MEMORY'):.0f}m"
        arguments = ["--rm", f"--name={container.id}", "--network=host", "--log-driver=none"]
        arguments += ["--pull=never", "--http-proxy=false"]
        arguments += [f"--memory={memory}", f"--memory-swap={memory}"]
        arguments += [f"--user={properties['user']}"] if "user" in properties else []
        arguments += [f"--env={name}={value}" for name, value in self._variables(container).items()]
        arguments += [f"--volume={path}:{path}" for path in self.batch.shared_paths]
        for point in properties.get("mountPoints", ()):
            source, mode = self._volume(point["sourceVolume"]), point.get("readOnly") and "ro"
            arguments.append(f"--volume={source}:{point['containerPath']}:{mode or 'rw'}")
        return ["podman", "run", *arguments, image, *properties.get("command", ())]

    def _run(self, container, image):
        command, folder = self._command(container, image), self._folder / f".{container.name}"
        stream, events = self.batch.open_stream(self.job, container.properties, self.id)
        if self._must_stop.is_set():
            return
        folder.mkdir(parents=True)
        with subprocess.Popen(
            command,
            cwd=folder,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            container.status, container.report["logStreamName"] = "RUNNING", stream
            self._note_running()
            for line in process.stdout:
                message = line.decode(errors="replace").removesuffix("\n")
                events.append({"timestamp": int(time.time() * 1000), "message": message})
        if events and events[0]["message"].startswith("Error: ") and process.returncode >= 125:
            raise LookupError(f"CannotStartContainerError: {events.pop(0)['message']}"[:255])
        container.report["exitCode"] = process.returncode
        # This file is all that podman says of it.
        if (folder / "oom").exists():
            container.report["reason"] = "OutOfMemoryError: Container killed due to memory usage"
