"""A cluster's settings, as `fleet slurm-conf` saved them, and what its commands share."""

import logging
import os
import pkgutil
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from batchyard.core.errors import BatchyardError, InvalidInput, nearest
from batchyard.fleet import slurm
from batchyard.fleet.config import Config
from batchyard.fleet.ec2 import Ec2, Hook
from batchyard.fleet.state import VERSION, State, Store, read_versioned

log = logging.getLogger(__package__)

SETTINGS_FILE = "cluster.json"


class Access(msgspec.Struct, frozen=True, kw_only=True):
    """Where the fleet config is, and how EC2 is called."""

    cluster: str
    config: str
    run_instances_overrides: str | None
    create_fleet_overrides: str | None
    region: str | None
    retries: int | None
    proxy: str | None
    hook: str | None
    address_wait: float

    def read_config(self) -> Config:
        return Config(self.config, self.run_instances_overrides, self.create_fleet_overrides)

    def connect(self) -> Ec2:
        return Ec2(self.cluster, self.region, self._sdk_config())

    def load_hook(self) -> Hook | None:
        if self.hook is None:
            return None
        try:
            hook: Hook = pkgutil.resolve_name(self.hook)
        except (ImportError, AttributeError, ValueError, SyntaxError) as error:
            raise InvalidInput(f"hook {self.hook!r}: {error}; give MODULE:FUNCTION") from None
        if not callable(hook):
            raise InvalidInput(f"hook {self.hook!r}: is not a function; give MODULE:FUNCTION")
        return hook

    def _sdk_config(self) -> Any:
        try:
            from botocore.config import Config as SdkConfig
        except ImportError:
            return None  # Ec2 says what to install
        retries: Any = {"mode": os.environ.get("AWS_RETRY_MODE", "standard")}
        if self.retries is not None:
            retries["max_attempts"] = self.retries
        proxies = {"http": self.proxy, "https": self.proxy} if self.proxy else None
        return SdkConfig(retries=retries, proxies=proxies)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    access: Access
    resources: list[str]  # each is QUEUE/RESOURCE
    rest: float
    boot_failures: int


def node_prefix(resource: str) -> str:
    return resource.replace("/", "-")


class Cluster:
    """The folder that `fleet slurm-conf` wrote."""

    def __init__(self, folder: Path) -> None:
        if not os.path.lexists(folder / SETTINGS_FILE):
            raise InvalidInput(
                f"{folder}: has no {SETTINGS_FILE}; "
                'give the --dir that "batchyard fleet slurm-conf" wrote to'
            )
        self.settings = read_versioned(folder / SETTINGS_FILE, Settings, "run slurm-conf again")
        self.store = Store(folder)
        self._by_prefix = {node_prefix(each): each for each in self.settings.resources}

    @cached_property
    def ec2(self) -> Ec2:
        return self.settings.access.connect()

    def resource_of(self, node: str) -> str:
        """A node's QUEUE/RESOURCE, or "" if it is not one of ours."""
        prefix, _, number = node.rpartition("-")
        return self._by_prefix.get(prefix, "") if number.isdigit() else ""

    def by_resource(self, nodes: Iterable[str]) -> dict[str, list[str]]:
        grouped = defaultdict(list)
        for node in nodes:
            grouped[self.resource_of(node)].append(node)
        return grouped

    def check_resource(self, resource: str) -> None:
        if resource not in (known := self.settings.resources):
            hint = nearest(resource, known) or f"; it has {', '.join(known)}"
            raise InvalidInput(f"the cluster has no resource {resource!r}{hint}")

    def enforce_holds(self, state: State, nodes: Mapping[str, slurm.SlurmNode]) -> None:
        """Keep Slurm off the powered-down nodes of resources that rest or are stopped."""
        free = self.by_resource(name for name, node in nodes.items() if node.free)
        for resource, health in state.health.items():
            if health.held(time.time()):
                slurm.mark_down(free.get(resource, []), health.reason)

    def terminate(self, ids: list[str]) -> None:
        failed = self.ec2.terminate(ids) if ids else {}
        # EC2 forgets an instance about an hour after its end. If it is only late, reconcile acts.
        errors = {id: e for id, e in failed.items() if e.code != "InvalidInstanceID.NotFound"}
        if errors:
            raise BatchyardError(
                f"{' '.join(errors)} may still be running, and reconcile will try again: "
                f"{next(iter(errors.values()))}"
            )
