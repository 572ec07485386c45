"""The Slurm back end: sbatch, squeue and scancel, and sacct for what squeue has forgotten."""

import contextlib
import os
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from msgspec import structs

from batchyard import runtime
from batchyard.backends.abilities import Abilities
from batchyard.backends.base import Context, Request, Submission
from batchyard.backends.remote.backend import RemoteBackend
from batchyard.backends.remote.provider import Array, Limits, Provider, ProviderStatus, SentArray
from batchyard.core.errors import BatchyardError, InvalidInput, nearest
from batchyard.core.options import Options
from batchyard.runtime.base.errors import CallFailed, CheckIfArrived, DoNotRetry, RetryLater
from batchyard.runtime.base.workdir import FolderWorkdir, Workdir

from . import answers, commands, partitions, requests
from .answers import SEPARATOR, Row
from .settings import SlurmSettings

_RETRYING = b"sleeping and retrying"
COMMANDS = ("sbatch", "squeue", "scancel", "scontrol")


class SlurmProvider(Provider):
    """Translates arrays into Slurm job arrays, through Slurm's commands."""

    title = "Slurm"
    element_id = "{id}_{index}"
    limits = Limits(array_size=1001)
    settings: SlurmSettings

    def __init__(self, settings: SlurmSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._cluster = [f"--clusters={settings.cluster}"] if settings.cluster else []
        self._may_start: set[tuple[str, str]] = set()
        """The ids and reasons of waiting jobs that one of their partitions can run."""

    @cached_property
    def workdir(self) -> Workdir:
        return FolderWorkdir(f"{self.context.layout.workdir}/slurm")

    @property
    def site(self) -> requests.Site:
        packages = os.path.dirname(os.path.dirname(runtime.__path__[0]))
        return requests.Site(self.context.layout.root, sys.executable, packages)

    def _variables(self) -> Mapping[str, str]:
        """Those of the machine that submits."""
        return os.environ

    def _whose(self) -> str:
        users = self.context.layout.owners_of_runs()
        return "--me" if len(users) == 1 else f"--user={','.join(map(str, sorted(users)))}"

    def _start(self, command: Sequence[str], stdin: str, stop_at: bytes) -> commands.Done:
        return commands.start(command, stdin, stop_at)

    def _run(self, *command: str, stdin: str = "", stop_at: bytes = b"") -> commands.Done:
        return commands.run(*command, stdin=stdin, stop_at=stop_at, start=self._start)

    def _ask(self, command: str, *arguments: str) -> str:
        code, stdout, stderr = self._run(command, *self._cluster, *arguments)
        if code:
            raise RetryLater(answers.gist(stderr) or f"{command} ended with exit code {code}")
        return stdout

    def refusal(self, options: Options, settings: SlurmSettings) -> str | None:
        if options.nodes > 1 and (options.image or settings.containers_only):
            return (
                "a job on several nodes cannot have an image, as its script needs srun; "
                "start the containers in the script, as in `srun apptainer exec ...`"
            )
        if options.nodes > 1 and any(mount.kind != "folder" for mount in options.mounts):
            return (
                "a job on several nodes cannot mount a bucket or an export: only one would see it"
            )
        return None

    def shape(self, submission: Submission) -> requests.Shape:
        return requests.shape_of(submission)

    def requests(self, array: Array) -> list[Request]:
        body = {
            "arguments": requests.arguments(array),
            "script": requests.script(array, self.site),
        }
        return [Request("sbatch", body)]

    def verify(self) -> None:
        if missing := [command for command in COMMANDS if not shutil.which(command)]:
            raise InvalidInput(
                f"Slurm's commands are not on PATH ({', '.join(missing)}); "
                "run this on a login node, give the target a host, or use --on local"
            )

    def learn_limits(self) -> Limits:
        code, stdout, stderr = self._run("scontrol", *self._cluster, "show", "config")
        if code and isinstance(answers.error_of(stderr), RetryLater | CheckIfArrived):
            raise RetryLater(answers.gist(stderr))
        size = answers.array_size(stdout) or self.limits.array_size
        return structs.replace(self.limits, array_size=size)

    def submit(self, array: Array) -> str:
        [request] = self.requests(array)
        arguments, script = request.body["arguments"], request.body["script"]
        # When the whole cluster's queue is full, sbatch would go on trying for minutes.
        code, stdout, stderr = self._run("sbatch", *arguments, stdin=script, stop_at=_RETRYING)
        if code > 0:
            raise answers.error_of(stderr or stdout)
        if id := answers.job_id(stdout):
            return id
        cause = f"sbatch printed no job id: {answers.gist(stdout + stderr) or 'it was silent'}"
        if code:
            raise CheckIfArrived(cause)
        # A site's wrapper may hide the id, or a refusal. It is done, so the queue tells which.
        try:
            found = self.find([array.name])
        except CallFailed:
            raise CheckIfArrived(cause) from None
        if not found:
            raise DoNotRetry(cause)
        return found[array.name]

    def _queue(self) -> list[Row]:
        # Not by ids: squeue fails for one that it has forgotten, and fetches all jobs for several.
        fields = ",".join(f"{field}:{SEPARATOR}" for field in answers.SQUEUE_FIELDS)
        flags = (self._whose(), "--all", "--states=all", "--noheader", f"--Format={fields}")
        return list(answers.rows(self._ask("squeue", *flags)))

    def _accounts(self, ids: Collection[str]) -> list[Row]:
        """The rows of sacct. There are none if the site keeps no accounts, or cannot reach them."""
        fields = f"--format={','.join(answers.SACCT_FIELDS)}"
        flags = ("--noheader", "--parsable", f"--delimiter={SEPARATOR}", fields)
        with contextlib.suppress(CallFailed, BatchyardError):
            return list(answers.rows(self._ask("sacct", *flags, f"--jobs={','.join(ids)}")))
        return []

    def _hopeless(self, rows: list[Row]) -> dict[str, str]:
        """By id, why none of its partitions can run a job, for those of `rows` where that is so."""
        found, nodes = {}, ""
        with contextlib.suppress(CallFailed, BatchyardError):
            for row in (row for row in rows if (row.id, row.reason) not in self._may_start):
                flags = ("--all", "--noheader", "--exact", f"--format={partitions.SINFO_FORMAT}")
                nodes = nodes or self._ask("sinfo", *flags)
                job = self._ask("scontrol", "--oneliner", "show", "job", row.id)
                if cause := partitions.obstacles(row.partition, row.reason, job, nodes):
                    found[row.id] = f"{row.reason} (partition {cause})"
                else:
                    self._may_start.add((row.id, row.reason))
        return found

    def find(self, names: Collection[str]) -> Mapping[str, str]:
        return {row.name: row.id for row in self._queue() if row.name in names}

    def poll(self, arrays: Sequence[SentArray]) -> Mapping[str, Mapping[int, ProviderStatus]]:
        names, site = {array.id: array.name for array in arrays}, self.site
        seen: dict[str, dict[int, ProviderStatus]] = {array.name: {} for array in arrays}
        rows = [row for row in self._queue() if names.get(row.id) == row.name]
        hopeless = self._hopeless([row for row in rows if answers.is_in_doubt(row)])
        for row in rows:
            status = answers.status_of(row, site)
            if row.state == "PENDING" and row.id in hopeless:
                status = ProviderStatus("queued", hopeless[row.id], patience=1.0)
            seen[row.name] |= dict.fromkeys(row.indexes, status)
        forgotten = [a.id for a in arrays if any(i not in seen[a.name] for i in a.indexes)]
        for row in answers.with_steps(self._accounts(forgotten)) if forgotten else ():
            status = answers.status_of(row, site)
            # Accounts may lag. What the controller has forgotten is over, whatever they say.
            if names.get(row.id) == row.name and status.phase == "ended":
                for index in row.indexes:
                    seen[row.name].setdefault(index, status)
        return seen

    def cancel(self, arrays: Sequence[SentArray]) -> None:
        ids = [a.id if a.is_all else f"{a.id}_[{answers.ranges_of(a.indexes)}]" for a in arrays]
        code, _, stderr = self._run("scancel", *self._cluster, "--quiet", *ids)
        if code and isinstance(answers.error_of(stderr), RetryLater | CheckIfArrived):
            raise RetryLater(answers.gist(stderr))

    def check(self) -> list[tuple[bool, str]]:
        try:
            self.verify()
            version = self._ask("sbatch", "--version").strip()
            listed = self._ask("sinfo", "--all", "--noheader", "--format=%P").split()
        except (CallFailed, BatchyardError) as error:
            return [(False, str(error))]
        found = [(True, f"{', '.join(COMMANDS)} are there ({version}), and the controller answers")]
        if answers.is_too_old(version):
            found.append(
                (False, f"{version} is too old; batchyard needs {answers.OLDEST} or later")
            )
        names = [name.rstrip("*") for name in listed]
        default = [name[:-1] for name in listed if name.endswith("*")]
        chosen = str(self.settings.partition or self._variables().get("SBATCH_PARTITION", ""))
        for name in chosen.split(",") if chosen else default:
            known = f"; there are {', '.join(names)}"
            cause = "exists" if name in names else f"does not exist{nearest(name, names) or known}"
            found.append((name in names, f'partition "{name}" {cause}'))
        return found


class SlurmBackend(RemoteBackend):
    Settings = SlurmSettings
    Provider = SlurmProvider
    abilities = Abilities(
        engines=("apptainer", "podman", "docker"),
        secrets=("env", "file", "aws", "gcp"),
        mounts=("folder", "gs", "s3", "nfs"),
        shares_files=True,
        confines=True,
        ranks=True,
        nodes=True,
    )

    def __new__(cls, settings: SlurmSettings, context: Context) -> "SlurmBackend":
        if settings.host:
            from .over_ssh import SshBackend

            return super().__new__(SshBackend)
        return super().__new__(cls)

    def workdir_parent(self) -> str:
        settings: SlurmSettings = self.settings
        if not settings.workdir:
            return ""
        folder = os.path.expanduser(os.path.expandvars(settings.workdir))
        if "$" in folder:
            raise InvalidInput(f'workdir "{settings.workdir}" has a variable that is not set')
        return os.path.normpath(os.path.join(self.context.layout.root, folder))
