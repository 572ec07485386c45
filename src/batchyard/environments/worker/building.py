"""Builds an environment from its locked packages, unless another builder has. It solves nothing."""

import asyncio
import fcntl
import hashlib
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import rattler
from rattler.exceptions import InstallerError

from batchyard.runtime.base import files
from batchyard.runtime.setup import archives, prefixes

from .. import store
from ..lock_file import NAME, parts_of
from ..requirements_file import is_direct
from ..tasks import Build, without_credentials
from . import wheels
from .channels import Channels
from .pixi_lock import PixiLock

_WRONG_HASH = f"does not have the hash that {NAME} gives it; the file or the lock was altered"


class _Progress(rattler.InstallerReporter):
    def __init__(self, count: int, show: Callable[[str], None]) -> None:
        self._done, self._count, self._show = 0, count, show
        show(f"0 of {count} packages")

    def on_link_complete(self, index: int) -> None:
        self._done += 1
        self._show(f"{self._done} of {self._count} packages")


def _site_packages(version: str, build: str) -> str:
    return f"lib/python{'.'.join(version.split('.')[:2])}{'t' * build.endswith('t')}/site-packages"


def _record(file: str, checksum: str, channels: Channels) -> rattler.RepoDataRecord:
    channel, subdir, file_name = file.rsplit("/", 2)
    (name, version, build), (kind, _, digits) = parts_of(file), checksum.partition(":")
    more: dict[str, Any] = {kind: bytes.fromhex(digits)}
    if name == "python":
        more["python_site_packages_path"] = _site_packages(version, build)
    number = int(found[0]) if (found := re.search(r"(?<![a-z\d])\d+$", build)) else 0
    url = f"{channels.url(channel)}/{subdir}/{file_name}"
    if url.startswith("file://"):  # py-rattler checks only what it downloads.
        with open(unquote(url.removeprefix("file://")), "rb") as stream:
            if hashlib.file_digest(stream, kind).hexdigest() != digits:
                raise ValueError(f'"{file}" {_WRONG_HASH}')
    record = rattler.PackageRecord(
        name, version, rattler.BuildString(build), number, subdir, **more
    )
    return rattler.RepoDataRecord(record, file_name, url, channels.url(channel))


def _link(task: Build, prefix: str, lock: int, show: Callable[[str], None]) -> None:
    channels, solution = Channels(task.recipe), task.solution
    pixi = PixiLock(task.recipe, channels)
    records = [_record(file, checksum, channels) for file, checksum in solution.packages.items()]
    downloads = store.downloads_in(os.path.dirname(prefix))
    platform: Any = task.platform
    with prefixes.locked(downloads, fcntl.LOCK_SH):
        store.note_use(downloads)
        cache: Any = downloads
        installing = rattler.install(
            records,
            prefix,
            cache,
            platform=rattler.Subdir(platform),
            execute_link_scripts=False,  # It would not tell us of one that fails.
            client=channels.client,
            reporter=_Progress(len(records), show),  # type: ignore[abstract]
        )
        try:
            asyncio.run(installing)
        except InstallerError as error:
            raise ValueError(_explained(" ".join(str(error).split()))) from None
    # The records name the channels' addresses, and other users may read them.
    for record in records:
        path = f"{prefix}/conda-meta/{record.name.normalized}-{record.version}-{record.build}.json"
        with open(path) as stream:
            files.write_whole(path, without_credentials(stream.read()).encode())
    lines = task.recipe.pip_for(task.platform).within(task.root)
    direct = list(filter(is_direct, lines))
    direct += pixi.direct(task.platform) if task.recipe.is_solved else []
    if solution.pip or direct:
        show("its pip part")
        python = next(record for record in records if record.name.normalized == "python")
        site = _site_packages(str(python.version), str(python.build))
        flags = [line for line in lines if line.startswith("-") and line != "--require-hashes"]
        foreign = "" if task.is_native else task.platform
        wheels.install([*flags, *direct], solution, prefix, foreign, site, lock)
    order = [(r.name.normalized, str(r.version), str(r.build_number)) for r in records]
    if not prefixes.note_linked(prefix, order) or task.is_native:
        show("its post-link scripts")
        prefixes.finish(prefix, task.platform, lock)


def _explained(words: str) -> str:
    found = re.search(r"[^\s/]+\.(conda|tar\.bz2)", words)
    file = f'"{found[0]}"' if found else "a package"
    if "hash" in words.lower() and "mismatch" in words.lower():
        return f"{file} {_WRONG_HASH}"
    if "404" in words:
        return f"its channel no longer has {file}; `batchyard lock --update` chooses anew"
    if "fetch" in words:
        return f"cannot fetch {file}; check the network, and your mirrors and proxies ({words})"
    return words


def build(task: Build, show: Callable[[str], None]) -> None:
    os.makedirs(folder := os.path.dirname(task.prefix), exist_ok=True)
    # Whoever may use the folder may use what is built in it.
    os.umask(~os.stat(folder).st_mode & 0o077)
    show("waiting for another builder")
    with prefixes.locked(task.prefix) as lock:
        store.note_use(task.prefix)
        if store.is_built(task.prefix, task.travels):
            return
        prefix = store.packing_place(task.prefix) if task.travels else task.prefix
        with prefixes.making(prefix):
            _link(task, prefix, lock, show)
            if task.travels:
                show("packing it")
                archives.pack(prefix, store.archive_of(task.prefix))
                files.remove(prefix)
