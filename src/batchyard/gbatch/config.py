"""Reads a python-batch config into typed values, with python-batch's defaults."""

# ruff: noqa: RUF012 - msgspec copies an empty default for each instance

import os
import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Struct

from batchyard.core.errors import InvalidInput, nearest
from batchyard.core.text import printable
from batchyard.readers.nodes import Faults, Node
from batchyard.readers.text import quoted
from batchyard.readers.typed import Checker, Record, Text
from batchyard.readers.yaml_tree import read_yaml

_NOTHING = (None, "~", "null", "Null", "NULL")
_SWITCHES = dict.fromkeys(("true", "yes", "y", "on", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "n", "off", "0"), False)


class Container(Record):
    image_uri: Annotated[Text, "The image."]
    entry_point: Annotated[Text, "The program, in place of the image's own."]
    commands: Annotated[list[Text], "Its arguments."]


class _Accelerator(Record):
    type: Annotated[Text, "Such as nvidia-tesla-t4."]
    count: Annotated[Text, "How many each machine has."]


class _Bucket(Record):
    bucket_name: Annotated[Text, "A bucket, or a folder in one."]
    gcs_path: Annotated[Text, "Where it is mounted."]


class _Written(Record):
    region: Annotated[Text, "Where the job runs."]
    job_prefix: Annotated[Text, "The start of the job's id."]
    project_id: Annotated[Text | None, "The project, unless a flag or a variable names it."] = None
    script_text: Annotated[Text | None, "What each task runs."] = None
    container: Annotated[Container | None, "What each task runs, in place of the script."] = None
    machine_type: Annotated[Text | None, "The kind of machine."] = None
    template_link: Annotated[Text | None, "An instance template, in place of that."] = None
    accelerator: Annotated[_Accelerator | None, "The GPUs of each machine."] = None
    install_gpu_drivers: Annotated[Text, "Whether the service installs them."] = Text("no")
    task_count: Annotated[Text, "How many tasks."] = Text("1")
    parallelism: Annotated[Text, "How many at once."] = Text("1")
    task_count_per_node: Annotated[Text, "How many at once on one machine."] = Text("1")
    cpu_milli: Annotated[Text, "Each task's cores, in thousandths."] = Text("1000")
    memory_mib: Annotated[Text, "Each task's memory."] = Text("102400")
    boot_disk_mib: Annotated[Text, "Each task's extra boot disk."] = Text("102400")
    volumes: Annotated[list[_Bucket], "Buckets to mount."] = []
    nfs_server: Annotated[Text | None, "The address of a server to mount."] = None
    nfs_remote_path: Annotated[Text, "Its export."] = Text("/nfshare")
    nfs_path: Annotated[Text, "Where that is mounted."] = Text("/mnt/nfs")
    network: Annotated[Text | None, "The network's name."] = None
    subnetwork: Annotated[Text | None, "The subnetwork's name."] = None
    no_external_ip_address: Annotated[Text, "Whether machines go without one."] = Text("no")
    allowed_locations: Annotated[list[Text] | Text, "regions/NAME or zones/NAME."] = []
    labels: Annotated[dict[str, Text] | None, "The job's labels."] = None


_PARTS: dict[str, type[Record]] = {
    "container": Container,
    "accelerator": _Accelerator,
    "volumes": _Bucket,
}


class Volume(NamedTuple):
    source: str
    """gs://BUCKET[/FOLDER], nfs://SERVER/EXPORT, or a folder of this machine."""
    path: str


class Config(Struct, frozen=True, kw_only=True):
    """What the file leaves out is empty or has its default. What does not count is dropped."""

    project_id: str
    region: str
    job_prefix: str
    script_text: str
    container: Container | None
    machine_type: str
    template_link: str
    accelerator_type: str
    accelerator_count: int
    install_gpu_drivers: bool
    task_count: int
    parallelism: int
    task_count_per_node: int
    cpu_milli: int
    memory_mib: int
    boot_disk_mib: int
    volumes: tuple[Volume, ...]
    network: str
    subnetwork: str
    no_external_ip_address: bool
    allowed_locations: tuple[str, ...]
    labels: dict[str, str]
    lines: dict[str, int]
    """Of the keys that are given. One that a flag gives has line 0."""

    def line(self, key: str) -> int:
        return self.lines.get(key, 0)


def keys_of(record: type[Record] = _Written) -> list[str]:
    return [key for key in record.__struct_fields__ if key not in Record.__struct_fields__]


def read_config(path: str, given: Mapping[str, str], warnings: Faults) -> Config:
    """`given` replaces keys of the file; `volumes` is then "SOURCE:PATH SOURCE:PATH".

    Raises `InvalidInput` with every fault. What python-batch would pass over goes to `warnings`.
    """
    faults = Faults(path)
    tree = read_yaml(path, faults, replaced=warnings)
    if not isinstance(tree.value, dict) or "jobs" in tree.value:
        raise faults.fatal(tree.line, 'not a python-batch config, which has keys such as "region:"')
    nodes = {key: node for key, node in tree.value.items() if node.value not in _NOTHING}
    if "install_gpu_drivers" in tree.value.keys() - nodes.keys():
        # To python-batch the bare key means yes.
        line = tree.value["install_gpu_drivers"].line
        faults.add(line, "install_gpu_drivers has no value; write true or false")
    nodes |= {key: Node(text) for key, text in given.items()}
    lines = {key: node.line for key, node in nodes.items()}
    if "volumes" in given:
        del nodes["volumes"]
    if "container" in nodes and isinstance(parts := nodes["container"].value, dict):
        # python-batch demands every key, so this is how an image keeps its own entrypoint.
        empty = [key for key in ("image_uri", "entry_point") if key in parts]
        blanks = {key: Node("", parts[key].line) for key in empty if parts[key].value in _NOTHING}
        nodes["container"] = Node(parts | blanks, lines["container"])
    known = _without_unknown(Node(nodes), _Written, warnings)
    written: _Written | None = Checker(faults).convert(known, _Written, "the file")
    if written is None or written.damaged:
        raise InvalidInput(*faults.take(), *warnings.take())
    config = _Values(written, faults).config(given.get("volumes"), lines)
    if faults:
        raise InvalidInput(*faults.take(), *warnings.take())
    if written.container and written.script_text:
        warnings.add(lines["script_text"], "script_text is ignored, as there is a container")
    for key in ("machine_type", "accelerator") if written.template_link else ():
        if key in lines:
            warnings.add(lines[key], f"{key} is ignored, as there is a template_link")
    return config


def _without_unknown(node: Node, record: type[Record], warnings: Faults) -> Node:
    """Other keys are no fault to python-batch, so files that work with it may have them."""
    if isinstance(node.value, list):
        return Node([_without_unknown(item, record, warnings) for item in node.value], node.line)
    if not isinstance(node.value, dict):
        return node
    known, kept = keys_of(record), {}
    for key, child in node.value.items():
        if key in known:
            kept[key] = _without_unknown(child, _PARTS[key], warnings) if key in _PARTS else child
        elif not key.startswith("x-") and len(warnings) < 100:
            warnings.add(child.line, f"the key {quoted(key)} is ignored{nearest(key, known)}")
    return Node(kept, node.line)


def warn(warnings: Faults) -> None:
    for message in warnings.take():
        print(f"batchyard: warning: {printable(message)}", file=sys.stderr)


def project_of(flag: str | None, config: Config) -> str:
    """Empty if nothing names one."""
    return flag or os.environ.get("GOOGLE_CLOUD_PROJECT") or config.project_id


class _Values:
    """Reads the texts of a file whose shape is sound."""

    def __init__(self, written: _Written, faults: Faults) -> None:
        self._written, self._faults = written, faults

    def config(self, volumes: str | None, lines: dict[str, int]) -> Config:
        written = self._written
        if not (written.container or (written.script_text or "").strip()):
            self._faults.add(0, "it does not say what to run; add script_text or container")
        if written.container and not (image := written.container.image_uri).strip():
            self._faults.add(image.line, "image_uri is empty; name an image")
        if not (written.machine_type or written.template_link):
            self._faults.add(0, "it names no machine; add machine_type or template_link")
        gpu = None if written.template_link else written.accelerator
        places, labels = written.allowed_locations, written.labels
        values: dict[str, Any] = {}
        for key in ("project_id", "region", "job_prefix", "template_link", "network", "subnetwork"):
            values[key] = str(getattr(written, key) or "")
        for key in ("task_count", "parallelism", "task_count_per_node", "cpu_milli", "memory_mib"):
            values[key] = self._number(key, getattr(written, key))
        for key in ("install_gpu_drivers", "no_external_ip_address"):
            values[key] = self._switch(key, getattr(written, key))
        return Config(
            script_text="" if written.container else str(written.script_text),
            container=written.container,
            machine_type="" if written.template_link else str(written.machine_type),
            accelerator_type=str(gpu.type) if gpu else "",
            accelerator_count=self._number("count", gpu.count, least=0) if gpu else 0,
            boot_disk_mib=self._number("boot_disk_mib", written.boot_disk_mib, least=0),
            volumes=self._volumes(volumes),
            allowed_locations=tuple(map(str, [places] if isinstance(places, str) else places)),
            labels={"env": "hpc", "type": "hpc"}
            if labels is None
            else {str(key): str(text) for key, text in labels.items()},
            lines=lines,
            **values,
        )

    def _number(self, key: str, text: Text, least: int = 1) -> int:
        # With a zero in front, python-batch would read it as octal.
        match = re.fullmatch(r"\+?(0|[1-9][0-9_]{0,14})(\.0*)?", text.strip())
        number = int(match[1].replace("_", "")) if match else -1
        if number < least:
            cause = f"{key} must be a plain whole number from {least}, not {quoted(text)}"
            self._faults.add(text.line, cause)
        return number

    def _switch(self, key: str, text: Text) -> bool:
        if (word := text.strip().lower()) not in _SWITCHES:
            self._faults.add(text.line, f"{key} must be true or false, not {quoted(text)}")
        return _SWITCHES.get(word, False)

    def _volumes(self, given: str | None) -> tuple[Volume, ...]:
        written, pairs = self._written, []
        if written.nfs_server:
            if "/" in written.nfs_server:
                cause = "nfs_server must be an address alone; put the export in nfs_remote_path"
                self._faults.add(written.nfs_server.line, cause)
            export = written.nfs_remote_path.removeprefix("/")
            pairs.append((f"nfs://{written.nfs_server}/{export}", written.nfs_path))
        pairs += [(_bucket(each.bucket_name), each.gcs_path) for each in written.volumes]
        for pair in (given or "").split():
            source, _, path = pair.rpartition(":")
            if source and not path.startswith("//"):
                pairs.append((source if source[0] in "./~" else _bucket(source), Text(path)))
            else:
                self._faults.add(0, f"write the volume {quoted(pair)} as BUCKET:/PATH")
        taken = set()
        for _, point in pairs:
            if not point.startswith("/") or ":" in point:
                cause = "must start with / and have no colon, as in /mnt/disks/work"
                self._faults.add(point.line, f"the mount point {quoted(point)} {cause}")
            elif point.rstrip("/") in taken:
                self._faults.add(point.line, f"two volumes are at {quoted(point)}; move one")
            taken.add(point.rstrip("/"))
        return tuple(Volume(source, str(point)) for source, point in pairs)


def _bucket(name: str) -> str:
    return "gs://" + name.removeprefix("gs://")
