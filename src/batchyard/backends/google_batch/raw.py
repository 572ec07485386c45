"""Raw pieces of a job in the API's JSON form: checks them against the proto, and merges them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from batchyard.core.errors import nearest

from .client import sdk

Json = dict[str, Any]
_MOST_BYTES = 900_000
"""A whole job may have 1 MB."""
_BY_POSITION = ("taskGroups", "instances", "networkInterfaces", "accelerators")
_OURS = {
    "name": "use the setting job_prefix",
    "uid": "the service sets it",
    "status": "the service sets it",
    "allocationPolicy.instances[0].instanceTemplate": "use the setting instance_template",
    "taskGroups[0].taskCount": "like jobs become tasks by themselves",
    "taskGroups[0].taskEnvironments": "like jobs become tasks by themselves",
    "taskGroups[0].taskSpec.runnables": "use the setting runnables",
}


def _loaded(written: object) -> Any:
    """A table as it is, or what a text of JSON says."""
    text = written if isinstance(written, str) else json.dumps(written, default=str)
    if len(text.encode(errors="replace")) > _MOST_BYTES:
        raise ValueError(f"it has over {_MOST_BYTES:,} bytes; keep long scripts in a bucket")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        hint = "; give the file's text, not its name" if text.endswith(".json") else ""
        raise ValueError(f"it is neither a table nor valid JSON ({error}){hint}") from None


def _message(descriptor: Any, value: Any, place: str) -> Json:
    """A message with the API's own names and types, as `--set` gives only text."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{place or 'it'} must be a table")
    # The SDK calls a field "type_" that the API calls "type".
    fields = {name.rstrip("_"): f for f in descriptor.fields for name in (f.name, f.json_name)}
    found = {}
    for name, item in value.items():
        if not (field := fields.get(name)):
            known = [each.json_name for each in descriptor.fields]
            hint = nearest(name, known) or f"; it has {', '.join(known)}"
            raise ValueError(f"{place or 'it'} has no field {name!r:.80}{hint}")
        where = f"{place}.{field.json_name}".lstrip(".")
        if where in _OURS:
            raise ValueError(f"{where} cannot be given: {_OURS[where]}")
        found[field.json_name] = _field(field, item, where)
    return found


def _field(field: Any, value: Any, place: str) -> Any:
    kind = field.message_type
    if kind and kind.GetOptions().map_entry:
        if not isinstance(value, Mapping):
            raise ValueError(f"{place} must be a table")
        inner = kind.fields_by_name["value"]
        return {key: _one(inner, item, f"{place}.{key}") for key, item in value.items()}
    if field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED:
        if not isinstance(value, list):
            raise ValueError(f"{place} must be a list")
        return [_one(field, item, f"{place}[{n}]") for n, item in enumerate(value)]
    return _one(field, value, place)


def _one(field: Any, value: Any, place: str) -> Any:
    if field.message_type and not field.message_type.full_name.startswith("google.protobuf."):
        return _message(field.message_type, value, place)
    if value is None or isinstance(value, Mapping | list):
        raise ValueError(f"{place} must be a single value")
    if field.enum_type and value not in (names := list(field.enum_type.values_by_name)):
        raise ValueError(f"{place} must be one of {', '.join(names[1:])}")
    if field.type in (field.TYPE_INT32, field.TYPE_INT64):
        if not (whole := re.fullmatch(r"(-?\d{1,18})(\.0*)?", str(value))):
            raise ValueError(f"{place} must be a whole number, not {value!r:.40}")
        return int(whole[1])
    if field.type == field.TYPE_BOOL:
        return {"true": True, "false": False}.get(str(value).lower(), value)
    return str(value) if field.type == field.TYPE_STRING and type(value) is int else value


def conform(kind: str, body: Json) -> None:
    """Raises ValueError unless the proto of that name takes it."""
    from google.protobuf.json_format import ParseDict, ParseError

    try:
        ParseDict(body, getattr(sdk(), kind).pb()())
    except (ParseError, OverflowError) as error:
        raise ValueError(str(error).rpartition(" field: ")[2].rstrip(".")[:300]) from None


def _checked(kind: str, value: Any, place: str) -> Json:
    body = _message(getattr(sdk(), kind).pb().DESCRIPTOR, value, place)
    conform(kind, body)
    return body


def job_patch(written: str | Mapping[str, Any]) -> Json:
    """Raises ValueError with a finished cause, as `runnables` does."""
    patch = _checked("Job", _loaded(written), "") if written else {}
    if len(patch.get("taskGroups", ())) > 1:
        raise ValueError("a job can have only one entry in taskGroups")
    return patch


def container(written: str | Mapping[str, Any]) -> Json:
    """Fields for the job's own container."""
    fields = (
        _message(sdk().Runnable.Container.pb().DESCRIPTOR, _loaded(written), "") if written else {}
    )
    for name in fields.keys() & {"imageUri", "entrypoint", "commands"}:
        raise ValueError(
            f"{name} cannot be given: use image, or the settings entrypoint and commands"
        )
    if fields:
        conform("Runnable", {"container": fields})
    return fields


def runnables(written: object) -> tuple[list[Json], list[Json]]:
    """The user's runnables: those that go before the job, and those that go after it."""
    if not isinstance(entries := _loaded(written or []), list):
        raise ValueError("it must be a list of tables")
    found = []
    for number, entry in enumerate(entries):
        place = f"entry {number + 1}"
        order = entry.pop("order", 0) if isinstance(entry, dict) else 0
        if not str(order).removeprefix("-").isdecimal():
            raise ValueError(f"{place}: order must be a whole number, below 0 to go before the job")
        runnable = _checked("Runnable", entry, place)
        if not (runnable.get("script") or "imageUri" in runnable.get("container", ())):
            raise ValueError(f"{place} needs script.text, script.path or container.imageUri")
        found.append((int(order), runnable))
    found.sort(key=lambda pair: pair[0])
    return [r for order, r in found if order < 0], [r for order, r in found if order >= 0]


def merged(ours: Any, theirs: Any, name: str = "") -> Any:
    """Tables merge by key, and so does the one entry of a list such as `taskGroups`.

    >>> merged({"instances": [{"a": 1}], "tags": ["x"]}, {"instances": [{"b": 2}], "tags": ["y"]})
    {'instances': [{'a': 1, 'b': 2}], 'tags': ['y']}
    """
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: merged(ours.get(key), item, key) for key, item in theirs.items()}
    if ours and name in _BY_POSITION:
        return [merged(ours[0], theirs[0]), *theirs[1:]] if theirs else ours
    return ours + theirs if ours and name == "volumes" else theirs
