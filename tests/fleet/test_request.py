"""The requests are those that ParallelCluster would send, plus a token and tags."""

import json

import pytest

from batchyard.fleet import Fleet
from fleet.elastic import create_fleet, run_instances

TEMPLATE = {"LaunchTemplateName": "lab-q-r", "Version": "$Latest"}
TAGS = [
    {"Key": "batchyard:cluster", "Value": "lab"},
    {"Key": "batchyard:queue", "Value": "q"},
    {"Key": "batchyard:resource", "Value": "r"},
    {"Key": "batchyard:token", "Value": "t1"},
]
OURS = {"ClientToken": "t1", "TagSpecifications": [{"ResourceType": "instance", "Tags": TAGS}]}
RESERVATIONS_FIRST = {"UsageStrategy": "use-capacity-reservations-first"}


def request(resource, all_or_nothing=False, **overrides):
    overrides = {name: {"q": {"r": value}} for name, value in overrides.items()}
    fleet = Fleet("lab", {"q": {"r": resource}}, **overrides)
    return fleet.request("q", "r", 4, all_or_nothing=all_or_nothing, token="t1")


@pytest.mark.parametrize(("all_or_nothing", "least"), [(False, 1), (True, 4)])
def test_run_instances_names_the_template_and_the_counts(all_or_nothing, least):
    expected = {"MinCount": least, "MaxCount": 4, "LaunchTemplate": TEMPLATE}
    assert request(run_instances(), all_or_nothing) == expected | OURS


def test_an_on_demand_fleet_offers_every_type_in_every_subnet_and_uses_reservations_first():
    resource = create_fleet(["s-1", "s-2"], AllocationStrategy="lowest-price", MaxPrice=3)
    assert request(resource, all_or_nothing=True) == OURS | {
        "Type": "instant",
        "LaunchTemplateConfigs": [
            {
                "LaunchTemplateSpecification": TEMPLATE,
                "Overrides": [
                    {"InstanceType": "c5.large", "SubnetId": "s-1"},
                    {"InstanceType": "c5.large", "SubnetId": "s-2"},
                    {"InstanceType": "m5.large", "SubnetId": "s-1"},
                    {"InstanceType": "m5.large", "SubnetId": "s-2"},
                ],
            }
        ],
        "TargetCapacitySpecification": {
            "TotalTargetCapacity": 4,
            "DefaultTargetCapacityType": "on-demand",
        },
        "OnDemandOptions": {
            "AllocationStrategy": "lowest-price",
            "SingleInstanceType": False,
            "SingleAvailabilityZone": False,
            "CapacityReservationOptions": RESERVATIONS_FIRST,
        },
    }


def test_a_spot_fleet_has_its_top_price_and_strategy():
    sent = request(
        create_fleet(
            ["s-1", "s-2"], ["c5.large"], "spot", MaxPrice=0.25, AllocationStrategy="diversified"
        ),
        all_or_nothing=True,
    )
    assert [pool["MaxPrice"] for pool in sent["LaunchTemplateConfigs"][0]["Overrides"]] == [
        "0.25"
    ] * 2
    assert "OnDemandOptions" not in sent
    assert sent["SpotOptions"] == {
        "AllocationStrategy": "diversified",
        "SingleInstanceType": True,
        "SingleAvailabilityZone": False,
        "MinTargetCapacity": 4,
    }


def test_a_capacity_block_needs_no_strategy():
    sent = request(
        create_fleet(["s-1"], capacity_type="capacity-block", CapacityReservationId="cr-1")
    )
    assert sent["TargetCapacitySpecification"]["DefaultTargetCapacityType"] == "capacity-block"
    assert sent["OnDemandOptions"] == {
        "SingleInstanceType": False,
        "SingleAvailabilityZone": True,
        "MinTargetCapacity": 1,
        "CapacityReservationOptions": RESERVATIONS_FIRST,
    }


def test_a_prioritized_strategy_follows_the_order_of_the_config():
    sent = request(create_fleet(["s-1", "s-2"], AllocationStrategy="prioritized"))
    pools = sent["LaunchTemplateConfigs"][0]["Overrides"]
    assert [pool["Priority"] for pool in pools] == [0, 1, 2, 3]


def test_an_override_replaces_a_whole_top_level_key():
    options = {"AllocationStrategy": "prioritized"}
    sent = request(create_fleet(["s-1"]), create_fleet_overrides={"OnDemandOptions": options})
    assert sent["OnDemandOptions"] == options


def test_overrides_keep_their_tags_but_cannot_displace_our_tags_or_token():
    team = {"Key": "team", "Value": "genomics"}
    volume = {"ResourceType": "volume", "Tags": [team]}
    instance = {"ResourceType": "instance", "Tags": [team, {"Key": "batchyard:cluster"}]}
    overrides = {"ClientToken": "always", "TagSpecifications": [instance, volume]}

    sent = request(run_instances(), run_instances_overrides=overrides)

    assert sent["ClientToken"] == "t1"
    assert sent["TagSpecifications"] == [volume, instance | {"Tags": [team, *TAGS]}]


def test_a_dry_run_prints_the_request_with_the_overrides_beside_the_config(
    command, tmp_path, monkeypatch
):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (tmp_path / "c.json").write_text(json.dumps({"q": {"r": run_instances()}}))
    (tmp_path / "run_instances_overrides.json").write_text('{"q": {"r": {"KeyName": "k"}}}')

    printed = command(
        *("launch", "--config", tmp_path / "c.json", "--cluster=lab", "--queue=q"),
        *("--resource=r", "--count=4", "--token=t1", "--dry-run"),
    )

    assert json.loads(printed) == request(run_instances()) | {"KeyName": "k"}
