"""The Kubernetes back end: an array is one Indexed Job, and each attempt an index of it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from batchyard.backends.abilities import Abilities
from batchyard.backends.base import Context, Request
from batchyard.backends.remote.arrays.records import ArrayRecords
from batchyard.backends.remote.backend import RemoteBackend
from batchyard.backends.remote.cloud import CloudProvider
from batchyard.backends.remote.provider import Array, Limits, ProviderStatus, SentArray
from batchyard.core.options import Options
from batchyard.core.units import parse_duration
from batchyard.runtime.protocol import token_of

from . import answers, requests
from .client import Client
from .requests import PREFIX, RUN_LABEL
from .settings import NAME, KubernetesSettings

PERMISSIONS = {
    ("batch", "jobs"): ("create", "list", "delete", "deletecollection"),
    ("", "pods"): ("list", "delete"),
    ("", "events"): ("list",),
}
_DELETED = ProviderStatus("ended", "somebody deleted its Job", "killed")


def _of_runs(tokens: Iterable[str]) -> str:
    return f"{RUN_LABEL} in ({','.join(sorted(set(tokens)))})"


class KubernetesProvider(CloudProvider):
    """Translates arrays into Indexed Jobs, and their pods into statuses."""

    title = "Kubernetes"
    element_id = "{id}-{index}"
    index_variable = "JOB_COMPLETION_INDEX"
    volume = requests.VOLUME
    has_own_volume = restarts_job = True
    limits = Limits(array_size=10_000, poll_gap=0.5, start_lag=60.0)
    settings: KubernetesSettings

    def __init__(self, settings: KubernetesSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._client = Client(settings.context, settings.namespace)
        self._patience: dict[str, float] = {}
        """`start_wait` for each Job that this driver has created."""
        self._dropped: defaultdict[str, set[int]] = defaultdict(set)
        """The indexes that were cancelled while they had no pod."""

    def identity(self, settings: KubernetesSettings) -> tuple[str, str]:
        who = f'the service account "{settings.service_account or "default"}"'
        who = f'the Secret "{settings.bucket_secret}"' if settings.bucket_secret else who
        return who, "give that identity access to the bucket"

    def refusal(self, options: Options, settings: Any) -> str | None:
        for name, reference in options.secrets:
            if not re.fullmatch(rf"k8s:{NAME}/[-\w.]+", reference, re.ASCII):
                return f'its secret "{name}" must be k8s:NAME/KEY, for one key of a Secret'
        for mount in options.mounts:
            if ".." in mount.source.split("/"):
                return f'its mount "{mount.source}" must lie inside its claim'
        return super().refusal(options, settings)

    def requests(self, array: Array) -> list[Request]:
        job = requests.job_of(array, self.launch(array.submissions[0]), self.variables(array))
        return [Request("create Job", job)]

    def verify(self) -> None:
        self._client.connect()

    def submit(self, array: Array) -> str:
        [request] = self.requests(array)
        self._client.call("POST", "jobs", body=request.body, fieldValidation="Strict")
        self._patience[array.name] = parse_duration(array.submissions[0].settings.start_wait)
        return PREFIX + array.name

    def _jobs(self, names: Collection[str]) -> dict[str, Any]:
        jobs = self._client.each("jobs", _of_runs(map(token_of, names)))
        return {job["metadata"]["name"]: job for job in jobs}

    def _pods(self, names: Collection[str]) -> Mapping[tuple[str, int], list[Any]]:
        """By Job and index, without those that have succeeded."""
        pods, ours = defaultdict(list), _of_runs(map(token_of, names))
        for pod in self._client.each("pods", ours, "status.phase!=Succeeded"):
            job, index, _ = pod["metadata"]["generateName"].rsplit("-", 2)
            pods[job, int(index)].append(pod)
        return pods

    def find(self, names: Collection[str]) -> Mapping[str, str]:
        jobs = self._jobs(names)
        return {name: PREFIX + name for name in names if PREFIX + name in jobs}

    def poll(self, arrays: Sequence[SentArray]) -> Mapping[str, Mapping[int, ProviderStatus]]:
        # Jobs come first, so that an index which has failed and has no pod has truly lost it.
        names, client = [array.name for array in arrays], self._client
        jobs, pods, statuses = self._jobs(names), self._pods(names), {}
        warnings = cache(client.warnings)
        for array in arrays:
            patience = self._patience.get(array.name, parse_duration(self.settings.start_wait))
            found = statuses[array.name] = {
                index: answers.of_pods(pods[array.id, index], client.now, patience, warnings)
                for index in array.indexes
                if (array.id, index) in pods
            }
            rest = [index for index in array.indexes if index not in found]
            if (job := jobs.get(array.id)) and rest:
                found |= answers.without_pods(job, rest, warnings)
                found |= dict.fromkeys(self._dropped[array.id].intersection(rest), _DELETED)
            elif not job and array.name in self._patience:
                over = [index for index in found if found[index].phase == "ended"]
                found |= dict.fromkeys(rest + over, _DELETED)
        return statuses

    def cancel(self, arrays: Sequence[SentArray]) -> None:
        """A deleted pod fails its index. An index with no pod yet is claimed, so it runs nothing."""
        self.release([array.id for array in arrays if array.is_all])
        some = [array for array in arrays if not array.is_all]
        pods = self._pods([array.name for array in some]) if some else {}
        for array in some:
            podless = [index for index in array.indexes if (array.id, index) not in pods]
            ArrayRecords(self).claim([(array.name, index) for index in podless])
            self._dropped[array.id].update(podless)
        doomed = [pod for a in some for index in a.indexes for pod in pods.get((a.id, index), ())]
        self.workdir.each(lambda pod: self._client.delete("pods", pod["metadata"]["name"]), doomed)

    def release(self, ids: Collection[str]) -> None:
        self.workdir.each(lambda id: self._client.delete("jobs", id), ids)

    def sweep(self, tokens: Collection[str]) -> None:
        self._client.delete("jobs", labelSelector=_of_runs(tokens))

    def check(self) -> list[tuple[bool, str]]:
        client = self._client
        version, namespace = client.call("GET", "version"), client.namespace
        is_new = (int(version["major"]), int(version["minor"].rstrip("+"))) >= (1, 29)
        found = [(is_new, f"the cluster runs {version['gitVersion']}; 1.29 or later is needed")]
        for (group, kind), verbs in PERMISSIONS.items():
            for verb in verbs:
                what = {"group": group, "resource": kind, "verb": verb, "namespace": namespace}
                review = client.call("POST", "reviews", body={"spec": {"resourceAttributes": what}})
                may = "may" if review["status"]["allowed"] else "may not"
                found.append((may == "may", f'you {may} {verb} {kind} in "{namespace}"'))
        return found


class KubernetesBackend(RemoteBackend):
    Settings = KubernetesSettings
    Provider = KubernetesProvider
    abilities = Abilities(images=True, secrets=("k8s",), mounts=("pvc",), confines=True)
