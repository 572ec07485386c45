"""Settles how a target gives a job its image, requirements, mounts and secrets, if it can."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

from batchyard.backends.abilities import DEFAULT_IMAGE, Abilities, ContainerSettings
from batchyard.core.options import Options
from batchyard.core.provisions import Mount, is_secret_file, parse_mount
from batchyard.core.spec import JobSpec
from batchyard.journal.layout import Layout
from batchyard.runtime.containers import engines
from batchyard.runtime.protocol import is_url, scheme_of
from batchyard.runtime.setup import mounts

if TYPE_CHECKING:
    from batchyard.runtime.protocol import records

_NAMED_MOUNTS = "/mnt/disks"
"""Where a container finds a mount that has only a name. Google Batch allows no other place."""
_SDKS = {"aws": ("boto3", "aws"), "gcp": ("google.auth", "google")}
_KIND_NAMES = {"folder": "a folder of this machine", "nfs": "an NFS export", "pvc": "a claim"}


class Provisioner:
    """Works out the provisions once for all jobs with the same options at one target.

    Raises ValueError if the target cannot give them.
    """

    def __init__(
        self, options: Options, settings: ContainerSettings, can: Abilities, layout: Layout
    ) -> None:
        self._options, self._can, self._layout = options, can, layout
        self._settings = settings
        self.provisions: records.Provisions = {}
        self._cwd_is_ours = False
        self._image = options.image
        if can.images or settings.containers_only:
            self._image = options.image or getattr(settings, "image", "") or DEFAULT_IMAGE
        has_pip = options.requirements and not options.conda
        needs_image = options.image or has_pip or getattr(settings, "image", "")
        self._is_bare = can.bare and not (needs_image or settings.containers_only)
        if self._image:
            self._add_image()
        if options.conda and not (can.shares_files or can.images or can.is_cluster):
            raise ValueError("no job can have a conda environment")
        if has_pip:
            self.provisions["packages"] = f"{layout.workdir}/packages"
        if options.mounts:
            self.provisions["mounts"] = list(map(self._mount, options.mounts))
        if options.secrets:
            self.provisions["secrets"] = dict(map(self._secret, options.secrets))
        if options.cwd:
            self._place_cwd(options.cwd)
        self._names = [mount.name for mount in options.mounts if mount.name]
        self._names += [name for name, _ in options.secrets if not is_secret_file(name)]

    def provide(self, attempt: "records.Attempt", spec: JobSpec) -> None:
        if self.provisions:
            attempt["provisions"] = self.provisions
        if self._is_bare and not spec.call:
            attempt["provisions"] = self.provisions | {"image": ""}
        if self._cwd_is_ours:
            del attempt["cwd"]
        if self._image and (call := spec.call):
            blobs = (call.function.blob, *call.function.shared, *call.shared)
            attempt["provisions"] = self.provisions | {"blobs": [blob.key for blob in blobs]}

    def clashes(self, spec: JobSpec) -> Iterator[str]:
        """A fault for each secret or mount whose name is reserved, or another variable's."""
        taken = [*self._names, *dict(self._options.env)]
        if spec.script:
            taken += [variable.name for variable in spec.inputs + spec.outputs + spec.params]
        for name in dict.fromkeys(self._names):
            if name.startswith("BATCHYARD_") or name in ("PATH", "PWD", "IFS"):
                yield spec.fault(f'a secret or a mount cannot be called "{name}"; rename it')
            elif taken.count(name) > 1:
                yield spec.fault(f'a secret or a mount clashes with another "{name}"; rename one')

    def _local(self, path: str) -> str:
        return os.path.normpath(self._layout.absolute(os.path.expanduser(path)))

    def _add_image(self) -> None:
        provisions, can, image = self.provisions, self._can, self._image
        if not (can.images or can.engines):
            raise ValueError("no job can have an image")
        provisions["image"] = self._local(image) if engines.is_file_image(image) else image
        if found := find_spec("cloudpickle"):
            provisions["cloudpickle"] = os.path.dirname(str(found.origin))
        if can.confines:
            provisions["confined"] = True
        if can.images and engines.engines_for(image) != engines.ENGINES:
            raise ValueError(f'its image "{image}" must be in a registry')
        if can.engines:
            self._add_engines(self._settings)

    def _add_engines(self, settings: ContainerSettings) -> None:
        provisions, can, image = self.provisions, self._can, self._image
        if settings.engine not in ("auto", *can.engines):
            raise ValueError(f"its engine must be {_one_of(can.engines)}, not {settings.engine}")
        allowed = can.engines if settings.engine == "auto" else (settings.engine,)
        candidates = [engine for engine in allowed if engine in engines.engines_for(image)]
        if not candidates:
            raise ValueError(f'only apptainer can run its image "{image}", not {_one_of(allowed)}')
        if ports := settings.published():
            provisions["ports"] = ports
            if not (candidates := [engine for engine in candidates if engine != "apptainer"]):
                raise ValueError("apptainer has no ports to publish: a job uses the machine's own")
        if can.is_here and not any(map(engines.program_of, candidates)):
            raise ValueError(f'its image "{image}" needs {_one_of(candidates)} on PATH')
        if can.shares_files and engines.is_file_image(image):
            if not os.path.exists(provisions["image"]):
                raise ValueError(f'its image "{image}" does not exist')
        provisions["engines"] = candidates
        provisions["images"] = self._local(settings.image_cache or f"{self._layout.workdir}/images")
        if settings.scratch_mount:
            provisions["scratch_mount"] = settings.scratch_mount
        if arguments := settings.engine_arguments():
            provisions["engine_args"] = arguments

    def _mount(self, written: Mount) -> "records.Mount":
        kind, can = written.kind, self._can
        if kind not in can.mounts:
            what = _KIND_NAMES.get(kind, "that bucket")
            raise ValueError(f'no job can mount {what} ("{written.source}"); make it an input')
        source = self._local(written.source) if kind == "folder" else written.source
        if kind == "folder" and can.shares_files and not os.path.exists(source):
            raise ValueError(f'its mount "{written.source}" does not exist')
        if kind != "folder" and can.shares_files:
            _check_mountable(written)
        if not self._image:
            _check_without_image(written, source)
        mount: records.Mount = {"source": source}
        if self._image:
            mount["path"] = written.path or f"{_NAMED_MOUNTS}/{written.name}"
        if written.name:
            mount["name"] = written.name
        if written.read_only:
            mount["read_only"] = True
        return mount

    def _secret(self, pair: tuple[str, str]) -> tuple[str, str]:
        (name, reference), can = pair, self._can
        kind, _, source = reference.partition(":")
        secret = f'its secret "{name}"'
        if not can.secrets:
            raise ValueError("no job can have secrets")
        if kind not in can.secrets:
            kinds = _one_of([f"{kind}:" for kind in can.secrets])
            raise ValueError(
                f"{secret} cannot come from {kind}:; only {kinds} references work here"
            )
        if os.path.isabs(name) and not self._image:
            raise ValueError(f"{secret} needs an image; without one, give a relative path")
        if kind == "file":
            source = self._local(source)
        if can.shares_files:
            if kind == "env" and source not in os.environ:
                raise ValueError(f"{secret} comes from the variable {source}, which is not set")
            if kind == "file" and os.path.isdir(source) and not is_secret_file(name):
                raise ValueError(
                    f'{secret} is a variable, and "{source}" a directory; give it a path'
                )
            if kind == "file" and not os.access(source, os.R_OK):
                raise ValueError(f'{secret} comes from the file "{source}", which cannot be read')
            if kind in _SDKS and not _is_installed(_SDKS[kind][0]):
                raise ValueError(f'{secret} needs the extra "{_SDKS[kind][1]}" of batchyard')
        return name, f"{kind}:{source}"

    def _place_cwd(self, cwd: str) -> None:
        """Resolve `cwd` to a mount, by its variable, path or source. A cloud mounts other URLs."""
        where = cwd if is_url(cwd) or cwd.startswith("$") else self._local(cwd)
        ways = [
            (way, mount)
            for mount in self.provisions.get("mounts", ())
            for way in (f"${mount.get('name')}", mount.get("path"), mount["source"])
            if way
        ]
        for way, mount in sorted(ways, key=lambda each: -len(each[0])):
            if (where + "/").startswith(way.rstrip("/") + "/"):
                mount["cwd"] = where.removeprefix(way).strip("/")
                self._cwd_is_ours = True
                return
        if self._can.images and scheme_of(cwd) in self._can.mounts:
            mount = self._mount(parse_mount(f"{cwd}:{_NAMED_MOUNTS}/.cwd"))
            mount["cwd"], self._cwd_is_ours = "", True
            self.provisions.setdefault("mounts", []).append(mount)
            return
        if is_url(cwd) or cwd.startswith("$"):
            raise ValueError(f'its cwd "{cwd}" lies in none of its mounts; add it to those')
        if self._image and os.path.isabs(cwd):
            self.provisions["cwd"], self._cwd_is_ours = cwd, True
        elif self._can.images:
            raise ValueError(
                f'its cwd "{cwd}" is a folder of this machine, which the job cannot see; '
                "list what it needs under files"
            )


def _check_mountable(mount: Mount) -> None:
    kind = mount.kind
    if kind == "nfs" and mounts.mounted_export(mount.source):
        return
    if kind == "nfs" and os.geteuid():
        raise ValueError(f'only root can mount "{mount.source}"; have it mounted on this machine')
    if not mounts.program_for(kind):
        raise ValueError(
            f'mounting "{mount.source}" needs {mounts.PROGRAMS[kind]} on PATH; '
            "install it, or make the files inputs"
        )


def _check_without_image(mount: Mount, source: str) -> None:
    if mount.path and mount.path != source:
        raise ValueError(
            f'only a job with an image can have "{mount.source}" at {mount.path}; '
            f'without one, write "NAME={mount.source}" and use "$NAME"'
        )
    is_ours = mount.kind != "folder" and not mounts.mounted_export(source)
    if mount.read_only and not is_ours:
        raise ValueError(f'only a job with an image can have "{mount.source}" read-only')


def _is_installed(module: str) -> bool:
    try:
        return bool(find_spec(module))
    except ModuleNotFoundError:
        return False


def _one_of(words: "list[str] | tuple[str, ...]") -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
