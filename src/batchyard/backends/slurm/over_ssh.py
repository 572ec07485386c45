"""A Slurm target with a `host`: the same commands on a login node, and a workdir over there."""

import errno
import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec import structs

from batchyard.backends.base import Context
from batchyard.backends.remote.pools.queues.folder import FolderQueue
from batchyard.backends.remote.provider import Limits, Queue
from batchyard.backends.remote.shipping.cluster import ClusterShipper, LinkWorkdir, path_of
from batchyard.core.errors import InvalidInput
from batchyard.core.options import Options
from batchyard.readers.buckets import cluster_settings
from batchyard.runtime.base.errors import CallFailed, CheckIfArrived
from batchyard.runtime.base.workdir import Workdir
from batchyard.runtime.containers.engines import is_file_image
from batchyard.runtime.filesystems.ssh_link import Dropped
from batchyard.runtime.protocol.pools import POOLS

from . import commands
from .backend import COMMANDS, SlurmBackend, SlurmProvider
from .requests import Site
from .settings import SlurmSettings

_VERSION = "{}.{}".format(*sys.version_info)
_LONGEST_FOR_CONDA = 46
"""With "/envs-UID/DIGEST" it must fit in the 79 characters that a packed environment has."""
_FOR_EVER = 1 << 62


class SshProvider(SlurmProvider):
    """Runs Slurm's commands through the agent on the login node."""

    shipper: ClusterShipper

    def __init__(self, settings: SlurmSettings, context: Context) -> None:
        super().__init__(settings, context)
        if not re.fullmatch(r"[\w.-]+", context.target, re.ASCII):
            raise InvalidInput(
                f'target "{context.target}" has a host, so its name is part of URLs, and may have '
                "only letters, digits, dots, hyphens and underscores"
            )
        self._root = f"ssh://{context.target}"
        url = self._root + os.path.normpath("/" + settings.workdir.lstrip("/"))
        self.shipper = ClusterShipper(url, self.bucket_settings(), context)
        self._link, self._python = self.shipper.link, settings.python

    def bucket_settings(self) -> Mapping[str, Mapping[str, Any]]:
        settings = cluster_settings(structs.asdict(self.settings), self.context.layout.root)
        # A run waits out a closed lid. `logs` or `clean` has somebody waiting for an answer.
        is_run = self.context.token and not self.context.read_only
        return {self._root: settings | ({"retries": _FOR_EVER} if is_run else {})}

    @cached_property
    def workdir(self) -> Workdir:
        return LinkWorkdir(f"{path_of(self.shipper.prefix)}/arrays", self._link)

    @property
    def site(self) -> Site:
        shipper = self.shipper
        return Site(path_of(shipper.url), self._python, shipper.packages, shipper.prefix)

    def queue(self, name: str) -> Queue:
        return FolderQueue(f"{self.workdir.location}/{POOLS}/{name}/queue", self._link.call)

    def refusal(self, options: Options, settings: SlurmSettings) -> str | None:
        places = [("cwd", options.cwd)] * (not options.cwd.startswith("$"))
        places += [("image", options.image)] * is_file_image(options.image)
        places += [("mount", mount.source) for mount in options.mounts if mount.kind == "folder"]
        places += [("secret", ref[5:]) for _, ref in options.secrets if ref.startswith("file:")]
        for what, path in [*places, ("image_cache", settings.image_cache)]:
            if path and not os.path.isabs(path):
                return f'its {what} "{path}" must be an absolute path on {settings.host}'
        if options.conda and len(os.fsencode(path_of(self.shipper.url))) > _LONGEST_FOR_CONDA:
            return (
                f"a conda environment needs a workdir of at most {_LONGEST_FOR_CONDA} characters; "
                "a short symbolic link to it will do"
            )
        return super().refusal(options, settings)

    def _variables(self) -> Mapping[str, str]:
        variables: dict[str, str] = self._link.about()["variables"]
        return variables

    def _whose(self) -> str:
        return "--me"

    def _start(self, command: Sequence[str], stdin: str, stop_at: bytes) -> commands.Done:
        inherited = self._variables()
        wanted = commands.environment(inherited)
        unset = list(inherited.keys() - wanted.keys())
        added = dict(wanted.items() - inherited.items())
        try:
            code, stdout, stderr = self._link.call(
                "run", command, stdin, stop_at.decode(), unset, added
            )
        except Dropped as error:
            raise CheckIfArrived(str(error)) from None
        except OSError as error:
            raise (
                TimeoutError(error.strerror) if error.errno == errno.ETIMEDOUT else error
            ) from None
        return code, stdout, stderr

    def verify(self) -> None:
        """`reach` does it, as a login is not quick."""

    def reach(self, has_calls: bool) -> None:
        host = self.settings.host
        try:
            missing = self._link.call("missing", COMMANDS)
            fault = has_calls and self.shipper.version_fault(_VERSION)
        except CallFailed as error:
            raise InvalidInput(str(error)) from None
        if missing:
            raise InvalidInput(
                f"Slurm's commands are not on the PATH of a login on {host} "
                f"({', '.join(missing)}); add them in ~/.bash_profile there"
            )
        if fault:
            raise InvalidInput(fault)
        self._link.holders.add(self.shipper)

    def learn_limits(self) -> Limits:
        self._python = self._link.about()["python"]
        return super().learn_limits()

    def check(self) -> list[tuple[bool, str]]:
        try:
            self.reach(has_calls=False)
        except InvalidInput as error:
            return [(False, str(error))]
        finally:
            self._link.holders.discard(self.shipper)
        about = self._link.about()
        found = f'{self.settings.host} has Python {about["version"]}, as "{about["python"]}"'
        if about["version"] != _VERSION:
            found += f"; scripts can run, but functions need {_VERSION}"
        return [(True, found), *super().check()]


class SshBackend(SlurmBackend):
    Provider = SshProvider
    provider: SshProvider
    abilities = structs.replace(
        SlurmBackend.abilities, secrets=("env", "file"), shares_files=False, is_cluster=True
    )

    def workdir_parent(self) -> str:
        return ""

    def reach(self, has_calls: bool) -> None:
        self.provider.reach(has_calls)
