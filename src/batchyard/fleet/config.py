"""Reads ParallelCluster's fleet-config.json and its two override files into typed values.

A resource is checked when it is asked for, so a fault in one does not stop the others.
"""

import json
import logging
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from batchyard.core.errors import InvalidInput, nearest

log = logging.getLogger(__package__)

Source = str | os.PathLike[str] | Mapping[str, Any]

_OVERRIDE_FILES = {
    "run-instances": "run_instances_overrides.json",
    "create-fleet": "create_fleet_overrides.json",
}
_ON_DEMAND_STRATEGIES = ("lowest-price", "prioritized")
_STRATEGIES = {
    "on-demand": _ON_DEMAND_STRATEGIES,
    "capacity-block": _ON_DEMAND_STRATEGIES,
    "spot": (
        "lowest-price",
        "diversified",
        "capacity-optimized",
        "capacity-optimized-prioritized",
        "price-capacity-optimized",
    ),
}
_KEYS = (
    "Api",
    "Instances",
    "CapacityType",
    "Networking",
    "AllocationStrategy",
    "MaxPrice",
    "CapacityReservationId",
)
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,59}")
_MOST_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Resource:
    """One kind of instance in a queue: ParallelCluster's "compute resource"."""

    queue: str
    name: str
    api: str
    capacity_type: str
    instance_types: tuple[str, ...]
    subnets: tuple[str, ...]
    strategy: str | None
    max_price: str | None
    overrides: Mapping[str, Any]


def check_name(kind: str, name: str) -> str:
    """Refuse a name that could not be part of a template's, a partition's and a node's name."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{kind} {_show(name)}: a name is up to 60 letters, digits, hyphens and underscores, "
            "and starts with a letter or a digit"
        )
    return name


class Config:
    """The queues and resources of a fleet config. Override files beside it are found by name."""

    def __init__(
        self,
        config: Source,
        run_instances_overrides: Source | None = None,
        create_fleet_overrides: Source | None = None,
    ) -> None:
        self._config = _Document(config, "fleet config")
        self._overrides: dict[str, _Document] = {}
        given = {"run-instances": run_instances_overrides, "create-fleet": create_fleet_overrides}
        for api, source in given.items():
            if source is None and not isinstance(config, Mapping):
                beside = Path(config).with_name(_OVERRIDE_FILES[api])
                source = beside if beside.exists() else None
            self._overrides[api] = _Document({} if source is None else source, f"{api} overrides")

        for api, document in self._overrides.items():
            for (queue, name), _ in document.entries.items():
                entry = self._config.entries.get((queue, name))
                if not isinstance(entry, Mapping) or entry.get("Api") != api:
                    place = document.place(queue, name)
                    log.warning("%s: unused, as no such resource has the Api %s", place, api)

    def resources(self) -> list[Resource]:
        """Every resource, in the file's order, or else every fault."""
        found: list[Resource] = []
        faults: list[str] = []
        for queue, name in self._config.entries:
            try:
                found.append(self.resource(queue, name))
            except InvalidInput as error:
                faults += error.faults
        if faults or not found:
            raise InvalidInput(*faults or [f"{self._config.name}: has no resources; add one"])
        return found

    def resource(self, queue: str, name: str) -> Resource:
        entries = self._config.entries
        if (queue, name) not in entries:
            if siblings := [n for q, n in entries if q == queue]:
                fault = f"queue {_show(queue)} has no resource {_unknown(name, siblings)}"
            else:
                fault = f"there is no queue {_unknown(queue, {q: None for q, _ in entries})}"
            raise InvalidInput(f"{self._config.name}: {fault}")
        check_name(f"{self._config.name}: queue", queue)
        check_name(f"{self._config.name}: queue {_show(queue)}, resource", name)

        entry = _ResourceReader(self._config.mapping(queue, name), self._config.place(queue, name))
        entry.refuse_misspelt_keys()
        api = entry.choice("Api", _OVERRIDE_FILES, required=True)
        is_fleet = api == "create-fleet"
        capacity_type = entry.choice("CapacityType", _STRATEGIES, required=is_fleet)
        resource = Resource(
            queue=queue,
            name=name,
            api=api or "",
            capacity_type=capacity_type or "on-demand",
            instance_types=entry.instance_types(required=is_fleet),
            subnets=entry.subnets() if is_fleet else (),
            strategy=entry.strategy(_STRATEGIES[capacity_type]) if capacity_type else None,
            max_price=entry.price(),
            overrides=self._overrides_of(api, queue, name) if api else {},
        )
        if entry.faults:
            raise InvalidInput(*entry.faults)
        return resource

    def _overrides_of(self, api: str, queue: str, name: str) -> Mapping[str, Any]:
        document = self._overrides[api]
        overrides = document.mapping(queue, name)
        entry = _ResourceReader(overrides, document.place(queue, name))
        if overrides.get("Type", "instant") != "instant":
            entry.refuse("Type", '"instant", since other fleets launch instances behind our back')
        specifications = overrides.get("TagSpecifications", [])
        if not _is_list_of(specifications, Mapping) or not all(
            _is_list_of(each.get("Tags", []), Mapping) for each in specifications
        ):
            entry.refuse("TagSpecifications", 'a list of {"ResourceType": ..., "Tags": [...]}')
        if entry.faults:
            raise InvalidInput(*entry.faults)
        return overrides


class _Document:
    """JSON of the shape {queue: {resource: entry}}."""

    def __init__(self, source: Source, kind: str) -> None:
        self.name = kind if isinstance(source, Mapping) else os.fspath(source)
        queues = source if isinstance(source, Mapping) else _read_json(Path(source))
        if not isinstance(queues, Mapping):
            raise InvalidInput(f'{self.name}: must be an object like {{"QUEUE": {{"RESOURCE": ...')
        self.entries: dict[tuple[str, str], Any] = {}
        for queue, resources in queues.items():
            if not isinstance(resources, Mapping):
                raise InvalidInput(
                    f"{self.name}: queue {_show(queue)} is {_show(resources)}, "
                    "but must be an object with an entry for each resource"
                )
            self.entries |= {(queue, name): entry for name, entry in resources.items()}

    def place(self, queue: str, name: str) -> str:
        return f"{self.name}: queue {_show(queue)}, resource {_show(name)}"

    def mapping(self, queue: str, name: str) -> Mapping[str, Any]:
        entry = self.entries.get((queue, name), {})
        if not isinstance(entry, Mapping):
            raise InvalidInput(f"{self.place(queue, name)}: {_show(entry)} is not an object")
        return entry


class _ResourceReader:
    """Reads one resource's keys, and gathers their faults."""

    def __init__(self, values: Mapping[str, Any], place: str) -> None:
        self._values = values
        self._place = place
        self.faults: list[str] = []

    def refuse(self, key: str, wanted: str) -> None:
        value: Any = self._values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        found = "missing" if value is None else _show(value)
        self.faults.append(f'{self._place}: "{key}" is {found}, but must be {wanted}')

    def refuse_misspelt_keys(self) -> None:
        # Other unknown keys pass, as a later ParallelCluster may write more than we read.
        folded = [key.casefold() for key in _KEYS]
        for key in self._values:
            if key not in _KEYS and get_close_matches(key.casefold(), folded, cutoff=0.85):
                self.faults.append(f"{self._place}: unknown key {_unknown(key, _KEYS)}")

    def choice(self, key: str, choices: Collection[str], *, required: bool = False) -> str | None:
        value = self._values.get(key)
        if isinstance(value, str) and value in choices:
            return value
        if value is not None or required:
            self.refuse(key, f"one of {', '.join(choices)}")
        return None

    def strategy(self, known: Collection[str]) -> str | None:
        """EC2 adds strategies, so a name that no capacity type has here is left for it to judge."""
        value = self._values.get("AllocationStrategy")
        is_name = isinstance(value, str) and re.fullmatch(r"[\w-]{1,64}", value)
        if not is_name or any(value in each for each in _STRATEGIES.values()):
            return self.choice("AllocationStrategy", known)
        unknown = _unknown(str(value), known)
        log.warning('%s: passing on the unknown "AllocationStrategy" %s', self._place, unknown)
        return value

    def instance_types(self, *, required: bool) -> tuple[str, ...]:
        instances: Any = self._values.get("Instances")
        if instances in (None, []) and not required:
            return ()
        types = []
        if _is_list_of(instances, Mapping):
            types = [each.get("InstanceType") for each in instances]
        return self._words("Instances", types, '[{"InstanceType": "c5.large"}]')

    def subnets(self) -> tuple[str, ...]:
        networking = self._values.get("Networking")
        subnets = networking.get("SubnetIds") if isinstance(networking, Mapping) else None
        return self._words("Networking.SubnetIds", subnets, '["subnet-0123"]')

    def price(self) -> str | None:
        price = self._values.get("MaxPrice")
        if price is not None and not re.fullmatch(r"[0-9]*\.?[0-9]+", str(price)):
            self.refuse("MaxPrice", "dollars an hour, like 0.25")
        return str(price) if price else None

    def _words(self, key: str, words: Any, example: str) -> tuple[str, ...]:
        if words and _is_list_of(words, str) and all(re.fullmatch(r"[\w.-]+", w) for w in words):
            return tuple(words)
        self.refuse(key, f"a list like {example}")
        return ()


def _read_json(path: Path) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen = {}
        for key, value in pairs:
            if key in seen:
                raise InvalidInput(f"{path}: the key {_show(key)} is given twice; remove one")
            seen[key] = value
        return seen

    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise InvalidInput(f"{path}: is over 16 MiB, which no fleet config is; check the path")
        return json.loads(content, object_pairs_hook=once_each)
    except InvalidInput:
        raise
    except OSError as error:
        raise InvalidInput(f"{path}: cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise InvalidInput(f"{place}: is not JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path}: is not JSON in UTF-8: {error}") from None


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, kind) for each in value)


def _unknown(word: str, known: Collection[str]) -> str:
    return _show(word) + (nearest(word, known) or f"; it has {_show(list(known))}")


def _show(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 120 else text[:117] + "..."
