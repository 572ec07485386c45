"""The fake's VMs. Each has a folder for its /mnt/disks, and runs the runnables of tasks.

A script runs on this machine's programs, in namespaces of its own for mounts and processes. A
container runs in podman, on loopback. A bucket is mounted by copying it in, and changes back.
Its modes are gcsfuse's. A GPU's driver is a folder with a script in it. Barriers are passed over.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
import uuid
from itertools import pairwise
from pathlib import Path

DISKS = "/mnt/disks"
TIMEOUT, UNCLASSIFIED = 50005, 50000
_TOOLBOX = "/var/lib/toolbox"
"""Under Container-Optimized OS, one of the few places on the disk whose files can be run."""
UNSHARE = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]
UNSHARE += ["--map-root-user"] if os.geteuid() else []


class Unfit(Exception):
    """The VM or a runnable could not be set up."""


class _Fuse:
    def __init__(self, remote_path, folder, words):
        from google.auth.credentials import AnonymousCredentials
        from google.cloud.storage import Client

        name, _, prefix = remote_path.partition("/")
        options = {"api_endpoint": os.environ["STORAGE_EMULATOR_HOST"]}
        self._bucket = Client("none", AnonymousCredentials(), client_options=options).bucket(name)
        if not self._bucket.exists():
            raise Unfit(f"gcsfuse: bucket {name} does not exist")
        self._prefix = prefix.rstrip("/") + "/" if prefix else ""
        self._folder, self._known = folder, {}
        given = dict(pairwise(words))
        self._file_mode = int(given.get("--file-mode", "644"), 8)
        self._dir_mode = int(given.get("--dir-mode", "755"), 8)
        # FUSE lets in only the user who mounted it.
        folder.chmod(self._dir_mode if "allow_other" in words else 0o700)
        self.sync()

    def sync(self):
        for path in self._folder.rglob("*"):
            key = self._prefix + str(path.relative_to(self._folder))
            if path.is_file() and self._known.get(key) != (data := path.read_bytes()):
                self._bucket.blob(key).upload_from_string(data)
                self._known[key] = data
        for blob in self._bucket.list_blobs(prefix=self._prefix):
            if blob.name not in self._known and not blob.name.endswith("/"):
                with contextlib.suppress(Exception):  # It may have been deleted meanwhile.
                    self._known[blob.name] = data = blob.download_as_bytes()
                    path = self._folder / blob.name.removeprefix(self._prefix)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(data)
                    path.chmod(self._file_mode)
                    for parent in path.relative_to(self._folder).parents[:-1]:
                        (self._folder / parent).chmod(self._dir_mode)


class Machine:
    def __init__(self, fake, job):
        self.fake, self.job, self.spec = fake, job, job.group.task_spec
        self.folder = Path(tempfile.mkdtemp(prefix="vm-", dir=fake.folder))
        self.name = f"zones/us-central1-a/instances/{uuid.uuid4().int >> 66}"
        self._mounts, self._fuses, self._gpu_driver = {}, [], None
        self._is_cos = all(runnable.HasField("container") for runnable in self.spec.runnables)
        for path in (DISKS, _TOOLBOX):
            (self.folder / path[1:]).mkdir(parents=True)

    def _join_network(self):
        for interface in self.job.message.allocation_policy.network.network_interfaces:
            network, name = (
                p.rpartition("/")[2] for p in (interface.network, interface.subnetwork)
            )
            if name not in self.fake.subnetworks:
                raise Unfit(f"code - CODE_GCE_RESOURCE_NOT_FOUND, subnetwork {name} was not found")
            if network not in ("", self.fake.subnetworks[name]):
                raise Unfit(f"code - CODE_GCE_BAD_REQUEST, {name} is no subnetwork of {network}")

    def boot(self):
        self._join_network()
        if any(each.install_gpu_drivers for each in self.job.message.allocation_policy.instances):
            self._gpu_driver = self.folder / "nvidia"
            for name in ("bin", "lib64"):
                (self._gpu_driver / name).mkdir(parents=True)
            (self._gpu_driver / "lib64/libcuda.so.1").touch()
            (self._gpu_driver / "bin/nvidia-smi").write_text("#!/bin/sh\necho GPU 0\n")
            (self._gpu_driver / "bin/nvidia-smi").chmod(0o755)
        for number, volume in enumerate(self.spec.volumes):
            path = os.path.normpath(volume.mount_path)
            if self._is_cos and not path.startswith(f"{DISKS}/"):
                raise Unfit(f"mkdir: cannot create directory '{path}': Read-only file system")
            folder = self.folder / f"volume-{number}"
            folder.mkdir()
            words = " ".join(volume.mount_options).split()
            if volume.HasField("gcs"):
                self._fuses.append(_Fuse(volume.gcs.remote_path, folder, words))
            elif volume.HasField("nfs"):
                export = f"{volume.nfs.server}:{volume.nfs.remote_path}"
                if not (folder := self.fake.exports.get(export)):
                    raise Unfit(f"mount.nfs: {export}: Connection timed out")
            self._mounts[path] = (Path(folder), "ro" in words)

    def _on_host(self, path):
        """Where a path of the VM's really is, and whether it is read-only."""
        path = os.path.normpath(path)
        for point in sorted(self._mounts, key=len, reverse=True):
            if f"{path}/".startswith(f"{point}/"):
                folder, is_read_only = self._mounts[point]
                return Path(f"{folder}{path.removeprefix(point)}"), is_read_only
        return self.folder / path[1:], False

    def _variables(self, task, runnable):
        variables = self.job.variables | {
            "BATCH_JOB_ID": self.job.id,
            "BATCH_JOB_UID": self.job.message.uid,
            "BATCH_TASK_INDEX": str(task.index),
            "BATCH_TASK_COUNT": str(len(self.job.tasks)),
            "BATCH_TASK_RETRY_ATTEMPT": str(task.retries),
        }
        own = self.job.group.task_environments[task.index : task.index + 1]
        for environment in (self.spec.environment, *own, runnable.environment):
            variables |= environment.variables
            for variable, name in environment.secret_variables.items():
                if name not in self.fake.secrets:
                    raise Unfit(f"failed to access the secret {name}")
                variables[variable] = self.fake.secrets[name]
        return variables

    def _script(self, script, variables):
        path = self.folder / f"script-{uuid.uuid4().hex}"
        if script.path and (seen := self._on_host(script.path)[0]).exists():
            text = seen.read_text()
        else:
            text = script.text or f"exec {shlex.quote(script.path)}"
        path.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}")
        lines = ["set -e", "mount -t tmpfs none /mnt", "mount -t tmpfs none /var/lib"]
        points = {p: (self.folder / p[1:], False) for p in (DISKS, _TOOLBOX)} | self._mounts
        for point, (folder, is_read_only) in sorted(points.items()):
            # This machine's own folders are not the fake's to change.
            assert point.startswith(("/mnt/", _TOOLBOX)), (
                f"the fake mounts only below /mnt, not at {point}"
            )
            where, options = shlex.quote(point), "bind,ro" if is_read_only else "bind"
            lines.append(f"mkdir -p {where}; mount -o {options} {shlex.quote(str(folder))} {where}")
        interpreter = path.read_text().partition("\n")[0][2:].strip().split(None, 1)
        # Not by exec: the first process of a namespace is deaf to signals, and must reap.
        lines.append(f"{shlex.join([*interpreter, str(path)])}; exit $?")
        base = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "HOME": str(self.folder)}
        return [*UNSHARE, "bash", "-c", "\n".join(lines)], base | variables

    def _container(self, container, variables, name):
        command = ["podman", "run", "--rm", "--quiet", f"--name={name}", "--network=host"]
        command += [f"--env={variable}={value}" for variable, value in variables.items()]
        for volume in container.volumes or [f"{point}:{point}" for point in self._mounts]:
            source, target, *mode = volume.split(":")
            folder, is_read_only = self._on_host(source)
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)  # As Docker does.
            flags = "ro" if is_read_only or "ro" in mode else "rw"
            if self._is_cos and not source.startswith((DISKS, _TOOLBOX)):
                flags += ",noexec"
            command.append(f"--volume={folder}:{target}:{flags}")
        command += [f"--volume={folder}:{folder}" for folder in self.job.shared_folders]
        command += [f"--volume={self._gpu_driver}:/usr/local/nvidia"] * bool(self._gpu_driver)
        command += [f"--entrypoint={container.entrypoint}"] * bool(container.entrypoint)
        # No test's container gets this machine's devices.
        command += [word for word in shlex.split(container.options) if word != "--privileged"]
        image = self.fake.pull(self.fake.images.get(container.image_uri, container.image_uri))
        return [*command, image, *container.commands], self.fake.podman_variables

    def start(self, task, runnable, log):
        variables, name = self._variables(task, runnable), ""
        if runnable.HasField("script"):
            command, environment = self._script(runnable.script, variables)
        else:
            name = f"task-{uuid.uuid4().hex}"
            command, environment = self._container(runnable.container, variables, name)
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        return _Running(self.fake, runnable, process, name)

    def run(self, task):
        """Returns the exit code. It returns at once when the task is halted."""
        limit = self.spec.max_run_duration.ToTimedelta().total_seconds() or float("inf")
        deadline, code, started = time.monotonic() + limit, 0, []
        with open(task.log_file, "ab", buffering=0) as log:
            try:
                for index, runnable in enumerate(self.spec.runnables):
                    if runnable.HasField("barrier") or (code and not runnable.always_run):
                        continue
                    try:
                        task.tell(runnable, index)
                        started.append(running := self.start(task, runnable, log))
                        status = 0 if runnable.background else running.wait(task, deadline)
                    except Unfit as error:
                        log.write(f"{error}\n".encode())
                        status = 1
                    if status or not runnable.background:
                        task.tell(runnable, index, status)
                    if task.halt is not None or time.monotonic() >= deadline:
                        return TIMEOUT if task.halt is None else task.halt
                    code = code or (0 if runnable.ignore_exit_status else status)
                heeded = (r for r in started if not r.runnable.ignore_exit_status)
                return code or next(filter(None, (r.process.poll() for r in heeded)), 0)
            finally:
                for running in started:
                    running.kill()
                for fuse in self._fuses:
                    fuse.sync()


class _Running:
    def __init__(self, fake, runnable, process, container):
        self.fake, self.runnable, self.process, self.container = fake, runnable, process, container

    def wait(self, task, deadline):
        if seconds := self.runnable.timeout.ToTimedelta().total_seconds():
            deadline = min(deadline, time.monotonic() + seconds)
        while task.halt is None and time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = self.process.wait(0.05)
                return 128 - code if code < 0 else code
        return TIMEOUT

    def kill(self):
        while self.process.poll() is None:
            if self.container:
                # It may not exist yet, and then this is repeated.
                command = ["podman", "kill", self.container]
                subprocess.run(command, env=self.fake.podman_variables, capture_output=True)
            else:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
