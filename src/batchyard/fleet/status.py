"""Puts Slurm's nodes beside EC2's instances. It changes nothing."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from batchyard.fleet import slurm
from batchyard.fleet.cluster import Cluster


@dataclass(frozen=True)
class Row:
    """A node with its instance. Either may be missing."""

    node: str | None
    state: str | None
    instance: str | None
    instance_state: str | None
    private_ip: str | None
    reason: str


@dataclass(frozen=True)
class Hold:
    """A resource that rests `until` then, or is stopped."""

    resource: str
    until: datetime | None
    reason: str


@dataclass(frozen=True)
class Status:
    nodes: list[Row]
    holds: list[Hold]


def read_status(cluster: Cluster) -> Status:
    instances = {each.id: each for each in cluster.ec2.instances()}
    state = cluster.store.read()
    launching, known = state.launching(), state.accounts_for()
    rows = []
    for name, node in slurm.read_nodes().items():
        flags = "+".join(flag.lower() for flag in node.state if flag != "CLOUD")
        reason = node.reason if node.failed or node.set_aside else ""
        if backing := state.backings.get(name):
            instance, seen = backing.instance, instances.pop(backing.instance.id, None)
            said = seen.state if seen else "not listed"
            rows.append(Row(name, flags, instance.id, said, instance.private_ip, reason))
        elif cluster.resource_of(name):
            rows.append(
                Row(name, flags, None, "launching" if name in launching else None, None, reason)
            )
    for seen in instances.values():
        if not seen.terminated:
            address = seen.instance.private_ip if seen.instance else None
            note = "being launched" if seen.token in known else "backs no node"
            rows.append(Row(None, None, seen.id, seen.state, address, note))

    holds = [
        Hold(
            resource,
            None if health.stopped else datetime.fromtimestamp(round(health.rests_until), UTC),
            health.reason,
        )
        for resource, health in state.health.items()
        if health.held(time.time())
    ]
    return Status(rows, holds)
