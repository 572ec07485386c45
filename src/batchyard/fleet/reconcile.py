"""Brings EC2's instances, Slurm's nodes and our record of them back into agreement."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping

from batchyard.fleet import slurm
from batchyard.fleet.cluster import Cluster
from batchyard.fleet.ec2 import InstanceStatus
from batchyard.fleet.resume import carry_out, take_over
from batchyard.fleet.shortfall import kind_of_end
from batchyard.fleet.state import Backing, Health, State

log = logging.getLogger(__package__)

# For so many seconds, an instance that EC2 does not list is taken to be late rather than gone.
_LISTING_LAG = 300


def reconcile(cluster: Cluster) -> None:
    # EC2 is asked first: whatever it lists was in the state before it was launched.
    asked = time.time()
    instances = {each.id: each for each in cluster.ec2.instances()}
    with cluster.store.owner() as owner:
        with cluster.store.change() as state:
            nodes = {n: v for n, v in slurm.read_nodes().items() if _is_ours(cluster, state, n)}
            intents = take_over(cluster, state, owner, nodes)
            _adopt(state, nodes, instances)
            failures = _review_backings(cluster, state, nodes, instances, asked)
            _reset_nodes(cluster, state, nodes, failures)
            known = state.accounts_for()
        strays = [
            each.id
            for each in instances.values()
            if not each.terminated and each.id not in known and each.token not in known
        ]
        for id in strays:
            log.warning("%s backs no node", id)
        try:
            cluster.terminate(strays)
        finally:
            carry_out(cluster, intents)


def release(cluster: Cluster, resource: str) -> None:
    """End a resource's rest or stop."""
    cluster.check_resource(resource)
    with cluster.store.change() as state:
        state.health[resource] = Health(last_good_launch=time.time())
        nodes = slurm.read_nodes()
        _put_back(cluster, state, {n: nodes[n] for n in cluster.by_resource(nodes)[resource]})


def _is_ours(cluster: Cluster, state: State, name: str) -> bool:
    # A resource may have left the config while its nodes still work.
    return bool(cluster.resource_of(name)) or name in state.backings


def _adopt(
    state: State,
    nodes: Mapping[str, slurm.SlurmNode],
    instances: Mapping[str, InstanceStatus],
) -> None:
    """Match nodes and instances by address, so that a lost state costs no job."""
    known, launching = state.accounts_for(), state.launching()
    at = {
        each.instance.private_ip: each.instance
        for each in instances.values()
        if each.alive and each.instance and each.id not in known
    }
    for name, node in nodes.items():
        if node.address in at and not (node.off or name in state.backings or name in launching):
            state.backings[name] = Backing(at.pop(node.address), time.time())
            log.info("%s is %s", name, state.backings[name].instance.id)


def _review_backings(
    cluster: Cluster,
    state: State,
    nodes: Mapping[str, slurm.SlurmNode],
    instances: Mapping[str, InstanceStatus],
    asked: float,
) -> dict[str, str]:
    """Drop the backings that are over. Returns why, for each node whose instance is gone."""
    failures, failed_boots = {}, {}
    for name, backing in list(state.backings.items()):
        node, seen = nodes.get(name), instances.get(backing.instance.id)
        is_gone = not seen.alive if seen else asked - backing.since > _LISTING_LAG
        if node is None or node.off:
            never_booted = node is not None and node.reason.startswith(slurm.BOOT_TIMED_OUT)
            why = "did not boot in time" if never_booted else "is no longer needed"
        elif is_gone:
            cause = (seen.state_reason or seen.state) if seen else "not listed"
            never_booted = node.booting and kind_of_end(cause) != "capacity"
            why = f"is gone ({cause})"
        elif node.failed:  # it stopped answering, and would be paid for until SuspendTime
            never_booted, why = False, f"is down ({node.reason})"
        else:
            if not (node.booting or node.down or backing.booted):
                backing.booted = True
                _count_boot(cluster, state, name, backing, failed=False)
            if node.address != backing.instance.private_ip:  # a restart of Slurm may forget it
                slurm.set_addresses({name: backing.instance})
            continue
        log.warning("%s%s: %s %s", backing.label, name, backing.instance.id, why)
        failures[name] = f"{backing.instance.id} {why}"
        del state.backings[name]
        if never_booted and not backing.booted:
            failed_boots[name] = backing
    # After the successes, which vouch for the rest of their launch.
    for name, backing in failed_boots.items():
        _count_boot(cluster, state, name, backing, failed=True)
    slurm.clear_addresses(name for name in failures if name in nodes)
    return failures


def _count_boot(
    cluster: Cluster, state: State, name: str, backing: Backing, *, failed: bool
) -> None:
    resource = cluster.resource_of(name)
    health = state.health_of(resource)
    # Failures show long after successes. Those no newer than a good launch prove nothing.
    if backing.since <= health.last_good_launch:
        return
    if not failed:
        health.boot_failures, health.last_good_launch = 0, backing.since
        return
    health.boot_failures += 1
    if health.boot_failures >= cluster.settings.boot_failures and not health.stopped:
        health.stopped = True
        health.reason = (
            f"stopped after {health.boot_failures} nodes in a row failed to boot; "
            f"mend it, then run: batchyard fleet release {resource}"
        )
        log.error("%s %s", resource, health.reason)


def _reset_nodes(
    cluster: Cluster,
    state: State,
    nodes: Mapping[str, slurm.SlurmNode],
    failures: Mapping[str, str],
) -> None:
    launching = state.launching()
    by_reason = defaultdict(list)
    for name, node in nodes.items():
        if node.off or node.leaving or name in state.backings or name in launching:
            continue
        # A booting node with no record is about to be resumed, or else Slurm will time it out.
        if (name in failures or not node.booting) and not node.set_aside:
            by_reason[failures.get(name, "it has no instance")].append(name)
        elif name in failures and not node.down:  # drained, but its jobs must still requeue
            by_reason[failures[name]].append(name)
    for reason, names in by_reason.items():
        log.warning("down: %s: %s", ",".join(names), reason)
        slurm.fail(names, reason)
    cluster.enforce_holds(state, nodes)
    _put_back(cluster, state, nodes)


def _put_back(cluster: Cluster, state: State, nodes: Mapping[str, slurm.SlurmNode]) -> None:
    ready = (n for n, node in nodes.items() if node.failed and node.off and not node.leaving)
    for resource, names in cluster.by_resource(ready).items():
        if not state.health_of(resource).held(time.time()):
            log.info("back in service: %s", ",".join(names))
            slurm.put_back(names)
