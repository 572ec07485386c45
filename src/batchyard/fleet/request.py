"""Builds the RunInstances or CreateFleet request for a resource. It does no I/O."""

import copy
import itertools
from typing import Any

from batchyard.fleet.config import Resource

CLUSTER_TAG = "batchyard:cluster"
QUEUE_TAG = "batchyard:queue"
RESOURCE_TAG = "batchyard:resource"
TOKEN_TAG = "batchyard:token"

OPERATIONS = {"run-instances": "RunInstances", "create-fleet": "CreateFleet"}


def build_request(
    cluster: str, resource: Resource, count: int, *, all_or_nothing: bool, token: str
) -> dict[str, Any]:
    template = {
        "LaunchTemplateName": f"{cluster}-{resource.queue}-{resource.name}",
        "Version": "$Latest",
    }
    least = count if all_or_nothing else 1
    request: dict[str, Any]
    if resource.api == "run-instances":
        request = {"MinCount": least, "MaxCount": count, "LaunchTemplate": template}
    else:
        request = _fleet_request(resource, template, least, count)
    request |= copy.deepcopy(dict(resource.overrides))

    # After the overrides: without these two, an instance could be launched twice or never found.
    request["ClientToken"] = token
    tags = {
        CLUSTER_TAG: cluster,
        QUEUE_TAG: resource.queue,
        RESOURCE_TAG: resource.name,
        TOKEN_TAG: token,
    }
    request["TagSpecifications"] = _with_tags(request.get("TagSpecifications", []), tags)
    return request


def _fleet_request(
    resource: Resource, template: dict[str, str], least: int, count: int
) -> dict[str, Any]:
    is_spot = resource.capacity_type == "spot"
    pools: list[dict[str, Any]] = []
    for instance_type, subnet in itertools.product(resource.instance_types, resource.subnets):
        pool: dict[str, Any] = {"InstanceType": instance_type, "SubnetId": subnet}
        if is_spot and resource.max_price:
            pool["MaxPrice"] = resource.max_price
        if resource.strategy in ("prioritized", "capacity-optimized-prioritized"):
            pool["Priority"] = float(len(pools))
        pools.append(pool)

    options: dict[str, Any] = {
        "SingleInstanceType": len(resource.instance_types) == 1,
        "SingleAvailabilityZone": len(resource.subnets) == 1,
    }
    if any(options.values()):  # EC2 takes a minimum only then
        options["MinTargetCapacity"] = least
    if resource.strategy:
        options["AllocationStrategy"] = resource.strategy
    if not is_spot:
        options["CapacityReservationOptions"] = {"UsageStrategy": "use-capacity-reservations-first"}

    return {
        "Type": "instant",
        "LaunchTemplateConfigs": [{"LaunchTemplateSpecification": template, "Overrides": pools}],
        "TargetCapacitySpecification": {
            "TotalTargetCapacity": count,
            "DefaultTargetCapacityType": resource.capacity_type,
        },
        "SpotOptions" if is_spot else "OnDemandOptions": options,
    }


def _with_tags(specifications: list[dict[str, Any]], tags: dict[str, str]) -> list[dict[str, Any]]:
    """EC2 takes one specification for each type of resource, so ours joins the user's."""
    others = [each for each in specifications if each.get("ResourceType") != "instance"]
    theirs = [
        tag
        for each in specifications
        if each.get("ResourceType") == "instance"
        for tag in each.get("Tags", [])
        if str(tag.get("Key")) not in tags
    ]
    ours = [{"Key": key, "Value": value} for key, value in tags.items()]
    return [*others, {"ResourceType": "instance", "Tags": theirs + ours}]
