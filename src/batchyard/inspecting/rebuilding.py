"""Makes a failed attempt true of this machine: its inputs fetched, and nothing real to spoil."""

import os
import shlex
import shutil
import sys
from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from batchyard.backends.abilities import ContainerSettings
from batchyard.backends.local.resources import usable_gpus
from batchyard.backends.logs import read_file, transfers_for
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.core.fingerprint import shown
from batchyard.core.spec import STATE_FOLDER
from batchyard.core.states import DONE
from batchyard.journal.reader import JournalReader
from batchyard.journal.rows import AttemptRow
from batchyard.runtime import protocol
from batchyard.runtime.attempt import inputs, outputs
from batchyard.runtime.base import files
from batchyard.runtime.base.walks import local_stamp
from batchyard.runtime.containers import engines
from batchyard.runtime.filesystems.base import Changed
from batchyard.runtime.protocol import LISTED, is_url
from batchyard.runtime.transfer.checkpoints import Checkpoint
from batchyard.runtime.transfer.downloads import Downloads, Links, Wanted
from batchyard.runtime.transfer.transfers import Transfers
from batchyard.storage.temps import temp_folder_of

from .story import Story

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Attempt, Provisions


def failed_attempt(story: Story, number: int | None) -> AttemptRow:
    """That with the `number`, or else the latest. One that was cancelled as it ran will do."""
    name = story.report.name
    if number:
        attempt = story.numbered(number)
        if attempt.status in (None, "ok"):
            state = "succeeded" if attempt.status else "is not over"
            raise InvalidInput(f'attempt {number} of job "{name}" {state}; name one that failed')
        return attempt
    for attempt in reversed(story.attempts):
        is_kept = os.path.exists(f"{story.layout.attempt(attempt.key)}/{protocol.SPEC}")
        if attempt.status not in (None, "ok") and (is_kept or attempt.status != "cancelled"):
            return attempt
    raise InvalidInput(
        f'job "{name}" has no failed attempt, and its state is {story.report.state}; '
        "`batchyard why` says more"
    )


class Rebuilding:
    def __init__(
        self, story: Story, row: AttemptRow, folder: str, warn: Callable[[str], None]
    ) -> None:
        """`folder` is the new attempt's own, and its name is the key."""
        self._story, self._row, self._layout = story, row, story.layout
        self._folder, self._warn = folder, warn

    @cached_property
    def _target(self) -> tuple[str, Any]:
        with self._story.backend_of(self._row) as backend:
            return backend.workdir_url(backend.settings), backend.bucket_settings()

    @cached_property
    def _transfers(self) -> Transfers:
        return transfers_for(self._layout.root, self._target[1])

    def _told(self) -> "Attempt":
        path = f"{self._layout.attempt(self._row.key)}/{protocol.SPEC}"
        workdir, buckets = ("", None) if os.path.exists(path) else self._target
        data = b""
        while more := read_file(self._layout, workdir, path, len(data), buckets):
            data += more
        what = f'attempt {self._story.number_of(self._row)} of job "{self._story.report.name}"'
        try:
            attempt: Attempt = protocol.parsed(data, path)
            return self._rehomed(attempt)
        except protocol.NewerFormat as error:
            raise InvalidInput(str(error)) from None
        except (ValueError, KeyError, TypeError):
            cause = "was removed by `clean`, or failed before it saved anything"
            if data:
                cause = f'is damaged in "{path}"'
            elif self._story.open_key == self._row.key:
                cause = "ended with no driver, and left nothing to rebuild it from"
            is_mended = self._story.report.state in DONE
            advice = "the job has succeeded since" if is_mended else "run the batch again first"
            raise BatchyardError(f"{what} {cause}; {advice}") from None

    def _rehomed(self, attempt: "Attempt") -> "Attempt":
        """The project may have been moved or copied since."""
        old, found, _ = attempt["folder"].rpartition(f"/{STATE_FOLDER}/")
        if (
            not (found and old)
            or old == self._layout.root
            or "placed" in attempt.get("provisions", ())
        ):
            return attempt

        def moved(value: Any) -> Any:
            if isinstance(value, str) and (value + "/").startswith(old + "/"):
                return self._layout.root + value[len(old) :]
            if isinstance(value, dict):
                return {name: moved(item) for name, item in value.items()}
            return list(map(moved, value)) if isinstance(value, list) else value

        places = ("inputs", "reads", "files", "cwd", "checkpoint", "provisions", "call")
        return {k: moved(v) if k in places else v for k, v in attempt.items()}  # type: ignore[return-value]

    def attempt(self, here: Callable[[], ContainerSettings]) -> "Attempt":
        """Its scratch folder and `outputs` are ready. `here` gives the local target's settings."""
        attempt, folder = self._told(), self._folder
        attempt["key"], attempt["folder"] = os.path.basename(folder), folder
        attempt.pop("staging", None)
        attempt["provisions"] = self._provisions(attempt.get("provisions", {}), here)
        if call := attempt.get("call"):
            self._place_call(attempt)
            if call["version"] == "{}.{}".format(*sys.version_info):
                call["python"] = sys.executable
        if wanted := -(-self._row.request.demand.gpus // 1000):
            attempt["devices"] = list(usable_gpus()[:wanted])
            if len(attempt["devices"]) < wanted:
                self._warn("this machine has fewer GPUs than it asked for")
        self._fetch_inputs(attempt)
        self._copy_checkpoint(attempt)
        os.makedirs(f"{folder}/outputs")
        os.makedirs(f"{folder}/scratch")
        outputs.make_folders(attempt, f"{folder}/outputs")
        inputs.prepare_places(attempt)
        self._copy_files(attempt)
        return inputs.side_by_side(attempt, folder)

    def _place_call(self, attempt: "Attempt") -> None:
        blobs = attempt["call"]["blobs"] = self._layout.blobs
        if not all(
            os.path.exists(files.blob_path(blobs, key)) for key in files.blobs_read(attempt)
        ):
            raise BatchyardError(
                f'the function of job "{attempt["job"]}", or a value that it was given, has been '
                "cleaned away; run the batch again first"
            )

    def _provisions(
        self, given: "Provisions", here: Callable[[], ContainerSettings]
    ) -> "Provisions":
        given.pop("placed", None)
        if (conda := given.get("conda")) and "archive" in conda:
            from batchyard.environments.store import unpack_here

            unpack_here(conda)
        given["packages"] = f"{self._layout.workdir}/packages"
        if not (image := given.get("image")):
            given.pop("image", None)
            for mount in given.get("mounts", ()):
                mount.pop("path", None)
            return given
        if found := find_spec("cloudpickle"):
            given["cloudpickle"] = os.path.dirname(str(found.origin))
        if any(map(engines.program_of, given.get("engines", ()))):
            return given
        settings, able = here(), engines.engines_for(image)
        given["engines"] = [settings.engine] if settings.engine in able else list(able)
        given["engine_args"] = settings.engine_arguments()
        cache = os.path.expanduser(settings.image_cache or f"{self._layout.workdir}/images")
        given["images"] = self._layout.absolute(cache)
        return given

    def _name(self, location: str) -> str:
        return shown(self._layout.relative(location))

    @cached_property
    def _makers(self) -> dict[str, str]:
        """By the name of a `Temp` folder: its job."""
        with JournalReader(self._layout) as journal:
            return {temp_folder_of(self._layout.temp(job) + "/"): job for job in journal.names()}

    def _loss_of(self, location: str, name: str) -> str:
        folder = temp_folder_of(location)
        workdir, _, inside = location.rpartition(f"/{folder}/")
        is_ours = folder and workdir in (self._layout.workdir, *self._layout.prefixes())
        if not (maker := is_ours and self._makers.get(folder)):
            return f'"{name}" is no longer there'
        return (
            f'the Temp "{inside}" was removed; to have it again, run the batch with '
            f"--force {shlex.quote(maker)}"
        )

    def _download(self, url: str, stamp: str, digest: str) -> tuple[str, str, str] | None:
        downloads = Downloads(self._transfers, f"{self._folder}/downloads")
        try:
            return downloads.fetch([Wanted(url, stamp, digest)])[0]
        except Changed:
            anything = files.DIRECTORY * digest.startswith(files.DIRECTORY) + LISTED
        try:
            found = downloads.fetch([Wanted(url, "", anything)])[0]
        except Changed:
            self._warn(self._loss_of(url, url))
            return None
        if found[2] != digest:
            self._warn(f'"{url}" has changed since it ran')
        return found

    def _fetch_inputs(self, attempt: "Attempt") -> None:
        reads = attempt.get("reads", [])
        attempt["reads"] = [read for read in reads if not is_url(read[0]) and self._is_there(*read)]
        if far := [read for read in reads if is_url(read[0])]:
            links = Links(f"{self._folder}/fetched", lambda location: is_url(location))
            fetched = self._transfers.flow.each(lambda read: self._download(*read), far)
            for (url, _, _), found in zip(far, fetched, strict=True):
                if found:
                    attempt["reads"].append((links.make(url, found[0]), *found[1:]))
            attempt["inputs"] = {n: links.localised(v) for n, v in attempt["inputs"].items()}

    def _is_there(self, path: str, stamp: str, digest: str) -> bool:
        if not os.path.exists(path):
            self._warn(self._loss_of(path, self._name(path)))
            return False
        if digest != "special" and local_stamp(path) != stamp:
            if files.is_late(digest):
                self._warn(f'"{self._name(path)}" was changed or touched since it ran')
            elif files.digest_path(path) != digest:
                self._warn(f'"{self._name(path)}" has changed since it ran')
        return True

    def _copy_files(self, attempt: "Attempt") -> None:
        for source, relative, digest in attempt.get("files", ()):
            if is_url(source) and (found := self._download(source, "", digest)):
                source = found[0]
            elif is_url(source) or not self._is_there(source, "", digest):
                continue
            inputs.copy_project_file(source, f"{self._folder}/scratch/{relative}")

    def _copy_checkpoint(self, attempt: "Attempt") -> None:
        if real := attempt.get("checkpoint"):
            copy = attempt["checkpoint"] = f"{self._folder}/checkpoint"
            if is_url(real):
                Checkpoint(real, copy).restore(self._transfers)
            elif os.path.isdir(real):
                shutil.copytree(real, copy, symlinks=True)
