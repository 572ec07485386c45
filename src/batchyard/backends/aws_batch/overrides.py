"""The setting `overrides`: raw pieces of requests, checked against botocore's model."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from batchyard.core.errors import nearest

from .client import Json

_PARTS = {
    "container": ("TaskContainerProperties", "name image command essential dependsOn"),
    "stager": (
        "TaskContainerProperties",
        "name image command essential dependsOn resourceRequirements",
    ),
    "task": ("EcsTaskProperties", "containers"),
    "definition": (
        "RegisterJobDefinitionRequest",
        "jobDefinitionName type containerProperties ecsProperties eksProperties nodeProperties "
        "platformCapabilities retryStrategy",
    ),
    "submit": (
        "SubmitJobRequest",
        "jobName jobQueue jobDefinition arrayProperties containerOverrides ecsPropertiesOverride "
        "eksPropertiesOverride nodeOverrides retryStrategy",
    ),
}
"""For each table: its shape in the model, and the members that are ours to set."""
_RENAMED = ("taskRoleArn", "platformVersion")
"""A task's members that a job of one container has under other names."""


@cache
def _model() -> Any:
    try:
        import botocore.session
    except ImportError:
        raise ValueError('they need boto3: install batchyard with its extra "aws"') from None
    return botocore.session.Session().get_service_model("batch")


def checked(written: Mapping[str, Any]) -> dict[str, Json]:
    """The overrides in the model's types, as a flag gives only text. Raises ValueError."""
    found = {}
    for part, table in written.items():
        if part not in _PARTS:
            hint = nearest(part, _PARTS) or f"; there are {', '.join(_PARTS)}"
            raise ValueError(f'there is no table "{part}"{hint}')
        shape, ours = _PARTS[part]
        found[part] = _typed(_model().shape_for(shape), table, part, is_whole=False)
        for name in found[part].keys() & ours.split():
            raise ValueError(f"{part}.{name} cannot be given, as batchyard sets it")
        if part in ("container", "task"):
            alone = {*_model().shape_for("ContainerProperties").members, *_RENAMED}
            for name in found[part].keys() - alone:
                raise ValueError(f"{part}.{name} cannot be given, as a lone container has none")
    return found


def _typed(shape: Any, value: Any, place: str, is_whole: bool = True) -> Any:
    kind = shape.type_name
    if kind == "structure" and isinstance(value, Mapping):
        for name in value.keys() - shape.members.keys():
            raise ValueError(f'{place} has no "{name}"{nearest(str(name), shape.members)}')
        for name in set(shape.required_members if is_whole else ()).difference(value):
            raise ValueError(f'{place} needs "{name}"')
        return {n: _typed(shape.members[n], v, f"{place}.{n}") for n, v in value.items()}
    if kind == "map" and isinstance(value, Mapping):
        return {str(n): _typed(shape.value, v, f"{place}.{n}") for n, v in value.items()}
    if kind == "list" and isinstance(value, list | tuple):
        return [_typed(shape.member, item, f"{place}[{n}]") for n, item in enumerate(value)]
    text = str(value) if isinstance(value, str | int | float) else None
    if kind == "boolean" and text and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if kind in ("integer", "long") and text and text.removeprefix("-").isdecimal():
        return int(text)
    if kind == "string" and text is not None:
        if shape.enum and text not in shape.enum:
            raise ValueError(f"{place} must be one of {', '.join(shape.enum)}")
        return text
    wanted = {"structure": "a table", "map": "a table", "list": "a list", "string": "text"}
    wanted["boolean"] = "true or false"
    raise ValueError(f"{place} must be {wanted.get(kind, 'a whole number')}")
