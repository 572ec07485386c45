"""Rewrites shipped attempts for a cluster's node, and their outcomes for a driver that is elsewhere.

In between, an attempt is like any other on a shared file system: it has paths, and no URLs but the web's.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys

from ..attempt.folders import take
from ..base import files
from ..base.shared_folder import wait_for
from ..base.walks import local_stamp
from ..base.workdir import FolderWorkdir, files_below
from ..pool.host import Host
from ..process.script import mapped, package_home
from ..protocol import LISTED, LOGS, SPEC, is_web
from .tree import Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt, Outcome


def _path_of(url: str) -> str:
    return "/" + url.split("/", 3)[3]


def _placed(file: tuple[str, str, str], places: dict[str, str]) -> tuple[str, str, str]:
    location, relative, digest = file
    if location in places and LISTED in digest:
        digest = files.digest_path(places[location])
    return places.get(location, location), relative, digest


class ClusterHost(Host):
    """A node that shares the workdir with its login node, and nothing with the driver."""

    def __init__(self, prefix: str, file_wait: float) -> None:
        """`prefix` is the URL of the batch's part of the workdir."""
        super().__init__(file_wait)
        self._work = _path_of(prefix)
        self._root = prefix.removesuffix(self._work)
        self._tree = Tree(os.path.dirname(self._work))
        self._shipped: dict[str, Attempt] = {}
        self._links: dict[str, tuple[str, dict[str, str]]] = {}
        """By key: the folder of links to the copies of its inputs, and what each stands for."""

    def prepare(self, attempt: Attempt) -> Attempt:
        shipped, attempt = attempt, attempt.copy()
        staging, work = attempt.pop("staging"), self._work
        attempt["folder"] = _path_of(staging["logs"])
        if "home" in attempt:
            attempt["home"] = f"{work}/jobs/{os.path.basename(attempt['home'])}"
        if "checkpoint" in attempt:
            attempt["checkpoint"] = _path_of(attempt["checkpoint"])
        if "call" in attempt:
            # The cluster may have a folder of the project's path, with other code in it.
            here = {"blobs": f"{work}/blobs", "root": f"{work}/project", "python": sys.executable}
            attempt["call"] = attempt["call"] | here | {"own_packages": True}  # type: ignore[typeddict-item]
        copies = {location: _path_of(url) for location, url in staging["sources"].items()}
        locations = [file[0] for file in (*attempt.get("reads", ()), *attempt.get("files", ()))]
        if any(map(is_web, locations)):
            attempt["staging"] = {"buckets": staging["buckets"]}
        places = {
            each: copies.get(each) or _path_of(each) for each in locations if not is_web(each)
        }
        super().prepare(
            attempt | {"reads": [(path, "", "") for path in places.values()], "files": []}
        )
        if "provisions" in attempt:
            self._place_provisions(attempt, copies, shipped["folder"].rpartition("/attempts/")[0])
        if "files" in attempt:
            attempt["files"] = [_placed(file, places) for file in attempt["files"]]
        attempt = self._inputs(attempt, copies)
        self._shipped[attempt["key"]] = shipped
        return attempt

    def _place_provisions(self, attempt: Attempt, copies: dict[str, str], drivers: str) -> None:
        """`drivers` is the path of the workdir beside the driver."""
        provisions = attempt["provisions"] = attempt["provisions"].copy()
        if "packages" in provisions:
            provisions["packages"] = f"{self._work}/packages"
        if "cloudpickle" in provisions:
            provisions["cloudpickle"] = f"{package_home()}/cloudpickle"
        if provisions.get("images") == f"{drivers}/images":
            provisions["images"] = f"{self._work}/images"
        if conda := provisions.get("conda"):
            from ..filesystems import FileSystems
            from ..setup.archives import fetch
            from ..transfer.transfers import Transfers

            conda = provisions["conda"] = conda.copy()
            # Beside the batches' folders: an environment's path must be short, and they share it.
            os.makedirs(top := f"{os.path.dirname(self._work)}/envs-{os.getuid()}", 0o700, True)
            prefix = conda["prefix"] = f"{top}/{os.path.basename(conda['prefix'])}"
            archive = copies[conda.pop("archive")]
            wait_for([archive], self._file_wait)
            folder = FolderWorkdir(os.path.dirname(archive))
            fetch(conda, archive, Transfers(FileSystems({})), folder)
            if "library" in conda:
                conda["library"], attempt["call"]["python"] = package_home(), f"{prefix}/bin/python"
                attempt["env"] = attempt["env"] | {"CONDA_PREFIX": prefix}

    def _stamp_of(self, path: str, digest: str) -> str:
        """As the driver's listing of it would have it."""
        if not digest.startswith(files.DIRECTORY):
            return "".join(entry[2] for entry in self._tree.listing(path))
        from ..filesystems.base import FileInfo, stamp_of

        entries = self._tree.listing(path + "/")
        return stamp_of("/", {each[0][len(path) + 1 :]: FileInfo(*each[:3]) for each in entries})

    def _inputs(self, attempt: Attempt, copies: dict[str, str]) -> Attempt:
        """Files of this cluster are used in place, and copies by links that have their names."""
        if "inputs" not in attempt:
            return attempt
        from ..transfer.downloads import Links

        here = tuple(self._shipped_roots(attempt, copies))

        def is_copied(location: str) -> bool:
            return not (is_web(location) or location.startswith(("/dev/null/", *here)))

        links, reads = Links(f"{self._work}/jobs/absent", is_copied), []
        if any(read[0] in copies for read in attempt["reads"]):
            folder = take(f"{attempt.get('home') or self._work + '/jobs/' + attempt['key']}-inputs")
            links = Links(folder, is_copied)
            self._links[attempt["key"]] = (folder, links.made)
        for location, stamp, digest in attempt["reads"]:
            if copy := copies.get(location):
                stamp = (FolderWorkdir(os.path.dirname(copy)).read("whole") or b"").decode()
                location = links.make(location, copy)
            elif not is_web(location):
                # With another stamp than that of now, it is read to check its digest.
                if self._stamp_of(location := _path_of(location), digest) == stamp:
                    stamp = local_stamp(location)
            reads.append((location, stamp, digest))
        values = {
            name: mapped(links.localised(v), lambda i: _path_of(i) if i.startswith(here) else i)
            for name, v in attempt["inputs"].items()
        }
        return attempt | {"reads": reads, "inputs": values}

    def _shipped_roots(self, attempt: Attempt, copies: dict[str, str]) -> set[str]:
        """How the URLs of this cluster begin. Several targets may name it."""
        places = (read[0] for read in attempt["reads"] if read[0] not in copies)
        return {url.removesuffix(_path_of(url)) + "/" for url in places if not is_web(url)}

    def conclude(self, attempt: Attempt, outcome: Outcome) -> None:
        folder, shipped = attempt["folder"], self._shipped.pop(attempt["key"])
        try:
            if private := outcome.pop("private", None):
                self._hand_over(private, f"{folder}/outputs", outcome)
        except OSError as error:
            outcome["status"], outcome["message"] = "setup", f"its outputs cannot be sent: {error}"
            outcome.pop("outputs", None)
        links, originals = self._links.pop(attempt["key"], ("", {}))
        for link, location in originals.items() if "message" in outcome else ():
            outcome["message"] = outcome["message"].replace(f'"{link}"', f'"{location}"')
        with contextlib.suppress(OSError):
            if links:
                files.remove(links)
            if os.path.exists(f"{folder}/{SPEC}"):  # `debug` rebuilds it beside the driver.
                files.write_whole(f"{folder}/{SPEC}", json.dumps(shipped).encode())
        outcome["traces"] = [name for name in LOGS if os.path.exists(f"{folder}/{name}")]
        if outcome["status"] not in ("ok", "lost", "cancelled"):
            from ..transfer.log_uploads import KEPT, pack_kept

            outcome["traces"] += [KEPT] * pack_kept(folder)
        # Untracked imports are files of the cluster, which the driver cannot check.
        outcome.pop("strays", None)
        is_bare = "image" not in attempt.get("provisions", ())
        if is_bare and outcome.get("message", "").startswith("raised ModuleNotFoundError"):
            outcome["message"] += (
                " on the cluster; add the package to requirements, or give the target a python "
                "that has it"
            )

    def _hand_over(self, private: str, folder: str, outcome: Outcome) -> None:
        """Move the outputs beside the logs, which frees their path for the job's next attempt."""
        import shutil

        for path, status in list(files_below(private)):
            if not stat.S_ISREG(status.st_mode):
                if not (os.path.isfile(path) or os.path.isdir(path)):
                    raise OSError(f'"{path[len(private) + 1 :]}" is not a plain file')
                with files.Writable(os.path.dirname(path)):
                    files.mirror(path, copy := f"{private}.copy", shutil.copy)
                    os.unlink(path)
                    os.rename(copy, path)
        os.makedirs(os.path.dirname(folder), exist_ok=True)
        os.rename(private, folder)
        outputs, outcome["stamps"] = outcome.get("outputs", []), {}
        for index, made in enumerate(outputs):
            if made:
                path = folder + made[0][len(private) :]
                outputs[index] = (self._root + path, made[1])
                outcome["stamps"][self._root + path] = self._stamp_of(path, made[1])
