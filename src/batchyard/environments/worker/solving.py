"""Solves a recipe for one or more platforms, to the same versions of the packages that it names."""

import asyncio
import os
import re
import sys
from typing import Any

import rattler
from rattler.exceptions import GatewayError, InvalidMatchSpecError, SolverError

from batchyard.core.fingerprint import digest
from batchyard.runtime.setup.conda import this_platform

from ..lock_file import Solution, parts_of
from ..recipes import channel_name, package_of, split_channel
from ..tasks import Solve
from . import wheels
from .channels import Channels
from .pixi_lock import PixiLock

_SYSTEMS = {
    "linux": {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"},
    "osx": {"__unix": "0", "__osx": "13.0"},
}
"""What a lock may assume of other machines, however new this one is."""
_MOST_LINES = 14
_Records = list[rattler.RepoDataRecord]


def _virtual_packages(platform: str, asked: dict[str, str]) -> list[rattler.GenericVirtualPackage]:
    versions = dict(_SYSTEMS[platform.partition("-")[0]])
    for found in rattler.VirtualPackage.detect() if platform == this_platform() else ():
        name, version = found.into_generic().name.normalized, found.into_generic().version
        if name == "__cuda" or (name in versions and version < rattler.Version(versions[name])):
            versions[name] = str(version)
    for name in ("cuda", "glibc", "linux", "osx"):
        if (given := os.environ.get(f"CONDA_OVERRIDE_{name.upper()}")) is not None:
            versions[f"__{name}"] = given
    return [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in (versions | asked).items()
        if version
    ]


class _Solver:
    def __init__(self, task: Solve) -> None:
        self._task, self._recipe = task, task.recipe
        self._channels = Channels(task.recipe)
        self._pixi = PixiLock(task.recipe, self._channels)

    def _spec(self, text: str) -> rattler.MatchSpec:
        channel, rest = split_channel(text)
        place = f"{self._channels.url(channel_name(channel))}::" if channel else ""
        try:
            return rattler.MatchSpec(place + rest)
        except InvalidMatchSpecError as error:
            raise ValueError(f'"{rest}" is no spec: {error}; write it like "bwa=0.7.18"') from None

    async def _query(self, platform: str, names: list[str]) -> _Records:
        """Channel by channel, so that a message can name the one that fails."""
        found: _Records = []
        subdirs: Any = [platform, "noarch"]
        for channel in self._channels.first:
            url = self._channels.url(channel)
            try:
                lists = await self._channels.gateway.query(
                    [url], subdirs, names, recursive=False, channel_relations="disabled"
                )
            except GatewayError as error:
                words = " ".join(str(error).split())
                if re.search(r"not find subdir|404|not found", words):
                    raise ValueError(f'there is no channel "{channel}" at {url}') from None
                raise ValueError(
                    f'cannot reach the channel "{channel}"; check the network, and your mirrors '
                    f"and proxies ({words})"
                ) from None
            found += [record for records in lists for record in records]
        return found

    async def _common_versions(self, names: list[str]) -> list[str]:
        """Constraints to the versions that every platform has."""
        offers = [await self._query(platform, names) for platform in self._task.platforms]
        constraints = []
        for name in names:
            each = [{str(r.version) for r in rs if r.name.normalized == name} for rs in offers]
            if common := set.intersection(*each):
                constraints.append(f"{name} {'|'.join(f'=={version}' for version in common)}")
        return constraints

    async def _preferred(self, platform: str) -> _Records:
        if self._pixi.records(platform) or platform not in self._task.preferred:
            return self._pixi.records(platform)
        kept = self._task.preferred[platform].packages
        names = [name for name, _, _ in map(parts_of, kept) if name != self._task.freed]
        return [r for r in await self._query(platform, names) if _entry(r)[0] in kept]

    async def _records(self, platform: str, matched: Solution | None) -> _Records:
        recipe, channels, pinned = self._recipe, self._channels, []
        texts = recipe.specs_for(platform)
        if recipe.is_solved:
            self._pixi.require(platform)
            pinned = self._pixi.records(platform)
            texts = [record.name.normalized for record in pinned]
            if "python" in texts or not recipe.python:
                return pinned
        specs, names = list(map(self._spec, texts)), list(map(package_of, texts))
        if recipe.python or (recipe.pip_for(platform).lines and "python" not in names):
            minor = recipe.python or "{}.{}".format(*sys.version_info)
            specs.append(rattler.MatchSpec(f"python {minor}.*"))
        await self._query(platform, names)
        constraints = []
        if matched:
            constraints = [f"{n} =={v}" for n, v in matched.versions.items() if n in self._shared]
        elif len(self._task.platforms) > 1:
            constraints = await self._common_versions(self._shared)
        subdirs: Any = [platform, "noarch"]
        try:
            return await rattler.solve(
                list(map(channels.url, channels.first)),
                specs,
                channels.gateway,
                subdirs,
                locked_packages=None if pinned else await self._preferred(platform),
                pinned_packages=pinned,
                virtual_packages=_virtual_packages(platform, recipe.system),
                channel_priority=channels.priority,
                constraints=constraints,
                channel_relations="disabled",
            )
        except SolverError as error:
            failure = ValueError(self._explained(str(error), platform, bool(matched)))
            if not (channels.spare and "o candidates" in str(error)):
                raise failure from None
        channels.first, channels.spare = channels.first + channels.spare, []
        try:
            await self._query(platform, names)
        except ValueError as error:
            raise ValueError(f"{failure}\nand {error}") from None
        return await self._records(platform, matched)

    @property
    def _shared(self) -> list[str]:
        """The packages that are named for every platform alike."""
        return [package_of(spec) for selector, spec in self._recipe.specs if not selector]

    def _explained(self, words: str, platform: str, is_matched: bool) -> str:
        lines = [line[:200] for line in words.partition("because of: ")[2].strip().splitlines()]
        lines = (lines or [words])[:_MOST_LINES] + ["..."] * (len(lines) > _MOST_LINES)
        head = f"nothing in {', '.join(self._channels.first)} fits on {platform}"
        if is_matched:
            head += (
                " at the versions that other platforms have (`batchyard lock --update` frees them)"
            )
        if self._recipe.python:
            head += f", with the Python {self._recipe.python} that its Python jobs need"
        return f"{head}: " + "\n  ".join(lines)

    async def _solution(self, platform: str, matched: Solution | None) -> Solution:
        records = sorted(await self._records(platform, matched), key=lambda r: r.name.normalized)
        ordered: Any = rattler.PackageRecord.sort_topologically(list(records))
        by_name = {record.name.normalized: record for record in records}
        solution = Solution(dict(_entry(by_name[each.name.normalized]) for each in ordered))
        python, wanted = solution.versions.get("python", ""), self._recipe.python
        if wanted and not python.startswith(f"{wanted}."):
            raise ValueError(f"it has Python {python}, and its Python jobs need {wanted}, as here")
        if self._recipe.is_solved:
            solution.pip = self._pixi.wheels(platform)
        elif (pip := self._recipe.pip_for(platform)).lines:
            before = self._task.preferred.get(platform)
            kept = self._pixi.wheels(platform) or (before.pip if before else {})
            kept = {name: wheel for name, wheel in kept.items() if name != self._task.freed}
            solution.pip = wheels.resolve(pip, records, platform, matched, kept)
        direct = self._recipe.pip_for(platform).direct
        if self._recipe.is_solved:
            direct = [os.path.relpath(x) if x[0] == "/" else x for x in self._pixi.direct(platform)]
        solution.unlocked = digest(direct)[:16] if direct else ""
        return solution

    async def solve(self) -> dict[str, Solution]:
        solutions, matched = {}, self._task.matched
        for platform in self._task.platforms:
            solutions[platform] = await self._solution(platform, matched)
            matched = matched or solutions[platform]
        return solutions


def _entry(record: rattler.RepoDataRecord) -> tuple[str, str]:
    channel, subdir, _ = record.url.rsplit("/", 2)
    file = f"{channel_name(channel)}/{subdir}/{record.file_name}"
    if record.sha256:
        return file, f"sha256:{record.sha256.hex()}"
    if record.md5:
        return file, f"md5:{record.md5.hex()}"
    raise ValueError(f'its channel gives no hash for "{file}", so it cannot be locked')


def solve(task: Solve) -> dict[str, Solution]:
    return asyncio.run(_Solver(task).solve())
