"""Takes one environment's packages from a `pixi.lock`."""

import os
from pathlib import Path
from typing import Any

import rattler

from batchyard.core.errors import nearest
from batchyard.runtime.python.packages import canonical

from ..lock_file import Wheel
from ..recipes import Recipe
from .channels import Channels


class PixiLock:
    def __init__(self, recipe: Recipe, channels: Channels) -> None:
        """It tells `channels` of its own. For a recipe without one, it is empty."""
        self._packages: dict[str, list[Any]] = {}
        self._records: dict[str, list[rattler.RepoDataRecord]] = {}
        self._label = recipe.pixi_lock[0] if recipe.pixi_lock else ""
        if not recipe.pixi_lock:
            return
        name = recipe.pixi_lock[1]
        try:
            environments = dict(rattler.LockFile.from_path(Path(self._label)).environments())
        except Exception as error:  # noqa: BLE001 (py-rattler's errors have no base of their own)
            raise ValueError(f"{self._label}: {error}") from None
        if name in environments:
            environment = environments[name]
            self._records = environment.conda_repodata_records()
            self._packages = environment.pypi_packages()
            if recipe.is_solved:
                channels.first = [channels.add(str(each)) for each in environment.channels()]
                channels.spare = []
        elif recipe.is_solved:
            hint = nearest(name, environments) or f"; it has {', '.join(environments)}"
            raise ValueError(f'{self._label} has no environment "{name}"{hint}')

    def records(self, platform: str) -> list[rattler.RepoDataRecord]:
        return self._records.get(platform, [])

    def require(self, platform: str) -> None:
        if platform not in self._records:
            raise ValueError(f"{self._label} has nothing for {platform}; add that with pixi")

    def wheels(self, platform: str) -> dict[str, Wheel]:
        return {
            canonical(each.name): Wheel(each.version, [f"sha256:{each.hashes.sha256.hex()}"])
            for each in self._packages.get(platform, ())
            if _is_from_index(each)
        }

    def direct(self, platform: str) -> list[str]:
        """Its paths, URLs and git requirements, as pip takes them."""
        places = (
            str(p.location) for p in self._packages.get(platform, ()) if not _is_from_index(p)
        )
        folder = os.path.abspath(os.path.dirname(self._label))
        return [
            place.removeprefix("direct+") if "://" in place else os.path.join(folder, place)
            for place in places
        ]


def _is_from_index(package: Any) -> bool:
    return str(package.location).startswith("http") and bool(
        package.hashes and package.hashes.sha256
    )
