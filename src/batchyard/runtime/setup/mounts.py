"""Makes the folders, buckets and NFS exports that an attempt mounts visible on this machine."""

from __future__ import annotations

import os
import sys

from ..base.errors import FailAttempt
from .order import output_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Mount
    from .order import Order

PROGRAMS = {"gs": "gcsfuse", "s3": "mount-s3", "nfs": "mount.nfs"}
_MOUNT_TABLE = "/proc/mounts"
_PATIENCE = 180.0


class Place:
    """A mount: the `folder` on this machine, and the `path` at which the job sees it."""

    def __init__(self, mount: Mount, folder: str) -> None:
        self.mount, self.folder = mount, folder
        self.path = mount.get("path", folder)


def kind_of(source: str) -> str:
    """One of "folder", "gs", "s3", "nfs" and "pvc"."""
    scheme, separator, _ = source.partition("://")
    return scheme if separator and scheme.isalnum() else "folder"


def program_for(kind: str) -> str | None:
    from shutil import which

    return which(PROGRAMS[kind]) or which(PROGRAMS[kind], path="/sbin:/usr/sbin")


def mounted_export(source: str, table: str = _MOUNT_TABLE) -> str | None:
    """Where this machine already has `nfs://server/path`, if anywhere."""
    server, _, path = source.removeprefix("nfs://").partition("/")
    wanted = f"{server}:/{path}".rstrip("/") + "/"
    if not os.path.exists(table):
        return None
    with open(table, errors="replace") as file:
        for line in file:
            device, folder, kind = (word.replace("\\040", " ") for word in line.split()[:3])
            export = device.rstrip("/") + "/"
            if kind in ("nfs", "nfs4") and wanted.startswith(export):
                return os.path.normpath(f"{folder}/{wanted.removeprefix(export)}")
    return None


def mount_command(mount: Mount, point: str, for_daemon: bool) -> list[str]:
    """`for_daemon` lets an engine that runs as another user into a FUSE mount."""
    kind, _, rest = mount["source"].partition("://")
    head, _, path = rest.rstrip("/").partition("/")
    read_only = mount.get("read_only", False)
    if kind == "nfs":
        return [PROGRAMS[kind], f"{head}:/{path}", point, "-o", "ro" if read_only else "rw"]
    if kind == "gs":
        flags = ["--implicit-dirs", *(["--only-dir", path] if path else [])]
        flags += ["-o", "ro"] * read_only + ["-o", "allow_other"] * for_daemon
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            flags += [f"--custom-endpoint={emulator.rstrip('/')}/storage/v1/", "--anonymous-access"]
    else:
        flags = ["--read-only"] if read_only else ["--allow-delete", "--allow-overwrite"]
        flags += ["--prefix", f"{path}/"] * bool(path) + ["--allow-other"] * for_daemon
        if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
            flags += ["--endpoint-url", endpoint, "--force-path-style"]
    return [PROGRAMS[kind], *flags, head, point]


def _unmount_command(point: str) -> list[str]:
    from shutil import which

    if sys.platform == "linux" and os.geteuid():
        return [which("fusermount3") or "fusermount", "-uz", point]
    return ["umount", "-l" if sys.platform == "linux" else "-f", point]


def _mount(order: Order, mount: Mount, engine: str) -> str:
    if "placed" in order.provisions:
        return mount["path"]
    source = mount["source"]
    kind = kind_of(source)
    folder = source if kind == "folder" else mounted_export(source) if kind == "nfs" else None
    if folder:
        if not os.path.exists(folder):
            raise FailAttempt("setup", f'its mount "{folder}" does not exist where the job runs')
        return folder
    if kind not in PROGRAMS:
        raise FailAttempt("setup", f'its mount "{source}" exists only in its cluster')
    if not (program := program_for(kind)):
        raise FailAttempt(
            "setup", f'mounting "{source}" needs {PROGRAMS[kind]}, which is not on PATH'
        )
    # Never in the workdir, whose folders are removed with all that they hold.
    point = os.path.realpath(f"/tmp/batchyard-mount-{os.urandom(8).hex()}")
    order.undo.note("rmdir", point)
    os.mkdir(point, 0o700)
    order.undo.note("run", *_unmount_command(point))
    command = mount_command(mount, point, for_daemon=engine == "docker" and os.geteuid() != 0)
    output_of([program, *command[1:]], f'cannot mount "{source}"', _PATIENCE, cwd="/")
    return point


def attach(order: Order, engine: str) -> list[Place]:
    places = []
    for mount in order.provisions.get("mounts", ()):
        try:
            places.append(Place(mount, _mount(order, mount, engine)))
        except FailAttempt as refusal:
            order.do_without(refusal)
    return places


def variables(places: list[Place]) -> dict[str, str]:
    return {place.mount["name"]: place.path for place in places if "name" in place.mount}


def cwd_of(order: Order, places: list[Place]) -> str:
    """The folder to start in as the job sees it, if that lies in a mount."""
    for place in places:
        if (inner := place.mount.get("cwd")) is not None:
            # A stager does not see its job's mounts.
            if not order.provisions.get("placed") and not os.path.isdir(f"{place.folder}/{inner}"):
                source = place.mount["source"]
                raise FailAttempt("setup", f'its cwd "{inner}" is not a folder in "{source}"')
            return os.path.normpath(f"{place.path}/{inner}")
    return ""
