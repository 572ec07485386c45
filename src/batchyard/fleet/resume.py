"""Gives instances to the nodes that Slurm powers up, and takes them from those it powers down."""

import logging
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from batchyard.core.arrays import chunks
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.fleet import slurm
from batchyard.fleet.cluster import Cluster
from batchyard.fleet.ec2 import Instance
from batchyard.fleet.launch import MOST_INSTANCES, Launcher, Order
from batchyard.fleet.shortfall import Shortfall
from batchyard.fleet.state import Backing, Intent, Part, State, job_label, job_list

log = logging.getLogger(__package__)

_LAUNCHES_AT_ONCE = 8


def resume(cluster: Cluster, names: list[str], jobs: Mapping[str, list[str]]) -> None:
    """Launch for the nodes that have no instance. `jobs` has the nodes that each waits for."""
    with cluster.store.owner() as owner:
        with cluster.store.change() as state:
            nodes = slurm.read_nodes()
            ours = [name for name in names if name in nodes and cluster.resource_of(name)]
            wanted = [name for name in ours if not (nodes[name].down or nodes[name].leaving)]
            for name in sorted(set(ours) - set(wanted)):
                log.warning("%s is %s, and gets no instance", name, "+".join(nodes[name].state))
            launching = state.launching()
            bare = [name for name in wanted if name not in state.backings and name not in launching]
            # A node that is up has an instance, even if the state was lost.
            bare = [name for name in bare if nodes[name].booting or nodes[name].off]
            slurm.clear_addresses(bare)
            refused = _refuse_held(cluster, state, bare, jobs)
            bare = [name for name in bare if name not in refused]
            # Run by hand, Slurm does not expect the node yet. Its own call will find nothing to do.
            slurm.power_up(name for name in bare if nodes[name].free)

            intents = take_over(cluster, state, owner, nodes)
            planned = plan(cluster, bare, jobs, owner)
            state.intents |= planned
        served = carry_out(cluster, intents | planned)
    _refuse_strangers(names, ours)
    if refused or not served:
        raise BatchyardError("some nodes got no instance; the lines above say why")


def suspend(cluster: Cluster, names: list[str]) -> None:
    """Terminate the nodes' instances. It needs neither the fleet config nor the controller."""
    with cluster.store.change() as state:
        ours = [name for name in names if name in state.backings or cluster.resource_of(name)]
        state.abandon(set(ours))
        ended = {name: state.backings.pop(name) for name in ours if name in state.backings}
        try:
            nodes = slurm.read_nodes()
            slurm.clear_addresses(name for name in ended if name in nodes)
            # Run by hand, Slurm still counts on the nodes.
            in_use = (n for n in ours if n in nodes and not (nodes[n].off or nodes[n].leaving))
            slurm.fail(in_use, "suspended by hand")
            cluster.enforce_holds(state, nodes)
        except BatchyardError as error:
            log.warning("%s", error)
    for name, backing in ended.items():
        log.info("%s%s gives up %s", backing.label, name, backing.instance.id)
    cluster.terminate([backing.instance.id for backing in ended.values()])
    _refuse_strangers(names, ours)


def plan(
    cluster: Cluster, names: list[str], jobs: Mapping[str, list[str]], owner: str
) -> dict[str, Intent]:
    """An all-or-nothing intent for each job of several nodes, then the rest by resource.

    Jobs of one node share a request, since any instance that it yields is all that one needs.
    """

    def parts(nodes: list[str]) -> list[Part]:
        return [
            Part(resource, uuid.uuid4().hex, len(some), some)
            for resource, members in cluster.by_resource(nodes).items()
            for some in chunks(members, MOST_INSTANCES)
        ]

    intents = []
    left = dict.fromkeys(names)
    for job, needed in jobs.items():
        if len(needed) > 1 and (own := [name for name in needed if name in left]):
            intents.append(Intent(owner, {job: needed}, True, parts(own)))
            for name in own:
                del left[name]
    # Nodes with a job come first, in Slurm's order, in case there are too few instances.
    waited_for = {name: None for needed in jobs.values() for name in needed if name in left}
    for part in parts(list(waited_for | left)):
        members = set(part.nodes)
        theirs = {job: needed for job, needed in jobs.items() if members.intersection(needed)}
        intents.append(Intent(owner, theirs, False, [part]))
    return {intent.parts[0].token: intent for intent in intents}


def take_over(
    cluster: Cluster, state: State, owner: str, nodes: Mapping[str, slurm.SlurmNode]
) -> dict[str, Intent]:
    """Claim the launches of commands that died. Sent again, they yield the same instances."""
    taken = {}
    for key, intent in list(state.intents.items()):
        if cluster.store.is_alive(intent.owner):
            continue
        state.abandon({n for n in intent.nodes if n not in nodes or not nodes[n].booting})
        if intent.nodes:
            log.info("%staking over the launch for %s", intent.label, ",".join(intent.nodes))
            intent.owner = owner
            taken[key] = intent
        else:
            del state.intents[key]
    return taken


def carry_out(cluster: Cluster, intents: Mapping[str, Intent]) -> bool:
    """Launch side by side, and say whether every node got an instance."""
    if not intents:
        return True
    try:
        access = cluster.settings.access
        launcher = Launcher(access.cluster, cluster.ec2, access.load_hook(), access.address_wait)
    except InvalidInput as error:
        for key in intents:
            _settle(cluster, key, {}, _wrong_setting(error), None)
        raise

    def serve(key: str, before: list[Future[bool]]) -> bool:
        if all(future.result() for future in before):
            return _serve(cluster, launcher, key, intents[key])
        why = Shortfall("service", "SharedNode", "another node of the job got no instance")
        _settle(cluster, key, {}, why, None)
        return False

    futures: dict[str, Future[bool]] = {}
    with ThreadPoolExecutor(_LAUNCHES_AT_ONCE) as pool:
        for key, intent in intents.items():
            # A job that shares a node with an earlier one is served only if that one was.
            needed = next(iter(intent.jobs.values())) if intent.all_or_nothing else []
            before = list({futures[name] for name in needed if name in futures})
            futures |= dict.fromkeys(intent.nodes, pool.submit(serve, key, before))
    results = [future.result() for future in futures.values()]
    return all(results)


def _refuse_held(
    cluster: Cluster, state: State, bare: list[str], jobs: Mapping[str, list[str]]
) -> set[str]:
    """Fail the nodes that Slurm chose just before their resource was held, and their jobs' rest."""
    refused: set[str] = set()
    for resource, names in cluster.by_resource(bare).items():
        health = state.health_of(resource)
        if health.held(time.time()):
            failing = set(names)
            theirs = {job: needed for job, needed in jobs.items() if failing.intersection(needed)}
            failing = failing.union(*theirs.values()).intersection(bare) - refused
            label = job_label(theirs)
            log.warning("%sdown: %s: %s", label, ",".join(sorted(failing)), health.reason)
            slurm.fail(sorted(failing), health.reason)
            refused |= failing
    return refused


def _serve(cluster: Cluster, launcher: Launcher, key: str, intent: Intent) -> bool:
    got: dict[str, list[Instance]] = {}
    shortfall, culprit = None, None
    for part in intent.parts:
        try:
            resource = cluster.settings.access.read_config().resource(*part.resource.split("/"))
            job = job_list(intent.jobs)
            order = Order(
                resource, part.count, intent.all_or_nothing, part.token, job, owns_token=True
            )
            launch = launcher.launch(order)
            got[part.token], shortfall = list(launch.instances), launch.shortfall
        except InvalidInput as error:
            shortfall = _wrong_setting(error)
        except Exception as error:  # the hook is anyone's code, and the nodes must not hang on it
            log.exception("%sthe launch failed", intent.label)
            shortfall = Shortfall("setting", type(error).__name__, str(error))
        if shortfall:
            culprit = part.resource
            break

    usable = {} if shortfall and intent.all_or_nothing else got
    used = _settle(cluster, key, usable, shortfall, culprit)
    spare = [each.id for some in got.values() for each in some if each.id not in used]
    launcher.give_back(spare, intent.label)
    return shortfall is None


def _settle(
    cluster: Cluster,
    key: str,
    got: Mapping[str, list[Instance]],
    shortfall: Shortfall | None,
    culprit: str | None,
) -> set[str]:
    """End an intent: tell Slurm of each node's instance or failure. Returns the ids in use."""
    # Slurm is told first. If we die before the state is saved, the intent is simply run again.
    with cluster.store.change() as state:
        intent = state.intents.pop(key, None)
        if intent is None:  # the state was removed meanwhile
            return set()
        now = time.time()
        backed = {
            name: instance
            for part in intent.parts
            for name, instance in zip(part.nodes, got.get(part.token, []), strict=False)
        }
        slurm.set_addresses(backed)
        for name, instance in backed.items():
            label = job_label([job for job, needed in intent.jobs.items() if name in needed])
            log.info("%s%s is %s at %s", label, name, instance.id, instance.private_ip)
            state.backings[name] = Backing(instance, now, label)

        if shortfall and (bare := [name for name in intent.nodes if name not in backed]):
            reason = str(shortfall)
            if culprit and shortfall.kind != "service":
                health = state.health_of(culprit)
                health.rests_until = now + cluster.settings.rest
                health.reason = health.reason if health.stopped else reason
                log.warning("%s%s rests for %g s", intent.label, culprit, cluster.settings.rest)
                cluster.enforce_holds(state, slurm.read_nodes())
            log.warning("%sdown: %s: %s", intent.label, ",".join(bare), reason)
            slurm.fail(bare, reason)
    return {instance.id for instance in backed.values()}


def _wrong_setting(error: InvalidInput) -> Shortfall:
    return Shortfall("setting", "InvalidInput", "; ".join(error.faults))


def _refuse_strangers(names: list[str], ours: list[str]) -> None:
    if strangers := sorted(set(names) - set(ours)):
        raise InvalidInput(
            f"not among this cluster's nodes: {', '.join(strangers[:10])}; "
            '"batchyard fleet status" lists them'
        )
