"""Checks what concerns clusters that are reached over SSH, before any job starts."""

from collections.abc import Iterator, Sequence

from batchyard.core.errors import InvalidInput
from batchyard.core.spec import COPY, JobSpec, files_of
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.filesystems.base import split
from batchyard.storage.temps import temp_folder_of

from .placements import Placements


def reach_targets(specs: Sequence[JobSpec], placements: Placements) -> None:
    """Log in first, so that a login that fails is one fault, and not one for each file."""
    # An image, an environment or setup lines may bring a function a Python of its own.
    callers = {spec.options for spec in specs if spec.call}
    plain = {
        options for options in callers if not (options.image or options.conda or options.setup)
    }
    for destination in dict.fromkeys(placed[0] for placed in placements.values()):
        has_calls = any(
            placements[options][0] is destination
            and "image" not in getattr(destination.provisioners.get(options), "provisions", ())
            for options in plain
            if options in placements
        )
        try:
            destination.backend.reach(has_calls)
        except InvalidInput as error:
            raise InvalidInput(f'target "{destination.target.name}": {error}') from None


def strangers(
    specs: Sequence[JobSpec], placements: Placements, filesystems: FileSystems
) -> Iterator[str]:
    """A fault for each job that names a file of a cluster on which it does not run."""

    def host_of(url: str) -> object:
        return url.startswith("ssh://") and filesystems.settings_of(split(url)[0]).get("host")

    for spec in specs:
        if spec.script is COPY or spec.expand or spec.options not in placements:
            continue
        paths = [path for _, _, path in files_of(spec.inputs + spec.outputs)]
        for url in (*paths, *spec.options.files):
            # A Temp was put there by us, and follows its readers.
            if (host := host_of(url)) and not temp_folder_of(url):
                destination = placements[spec.options][0]
                if host != host_of(destination.backend.workdir_url(destination.backend.settings)):
                    name = split(url)[0].removeprefix("ssh://")
                    yield spec.fault(
                        f'"{url}" lies on the cluster of target "{name}", and the job runs on '
                        f'"{destination.target.name}"; give it on="{name}"'
                    )
                    break
