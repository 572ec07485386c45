"""A wrong config is refused with its place."""

import json

import pytest

from batchyard.core.errors import InvalidInput
from batchyard.fleet import Fleet
from fleet.elastic import create_fleet, run_instances

GOOD = create_fleet(["subnet-1"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Api": None}, '"Api" is missing, but must be one of run-instances, create-fleet'),
        ({"Api": ["create-fleet"]}, '"Api" is ["create-fleet"]'),
        ({"CapacityType": "SPOT"}, '"CapacityType" is "SPOT"'),
        ({"CapacityType": None}, '"CapacityType" is missing'),
        ({"Instances": []}, '"Instances" is []'),
        ({"Instances": ["c5.large"]}, '"Instances" is ["c5.large"], but must be a list like'),
        ({"Instances": [{"InstanceType": "c5*"}]}, '"Instances" is'),
        ({"Networking": None}, '"Networking.SubnetIds" is missing'),
        ({"Networking": {"SubnetIds": "subnet-1"}}, '"Networking.SubnetIds" is "subnet-1"'),
        ({"AllocationStrategy": "diversified"}, "must be one of lowest-price, prioritized"),
        ({"MaxPrice": "0,25"}, '"MaxPrice" is "0,25"'),
        ({"MaxPrice": -1}, '"MaxPrice" is -1'),
        ({"MaxPrice": True}, '"MaxPrice" is true'),
        ({"MaxPrise": 1}, 'unknown key "MaxPrise"; did you mean "MaxPrice"?'),
    ],
)
def test_a_fault_names_the_queue_the_resource_and_the_key(change, message):
    with pytest.raises(InvalidInput) as refusal:
        Fleet("lab", {"gpu": {"big": GOOD | change}}).request("gpu", "big", 1)
    assert str(refusal.value).startswith('fleet config: queue "gpu", resource "big": ')
    assert message in str(refusal.value)


def test_a_fault_in_one_resource_or_a_new_key_does_not_stop_another():
    config = {"q": {"bad": {"Api": 7}, "good": GOOD | {"Tenancy": "default"}}}
    assert Fleet("lab", config).request("q", "good", 1)["Type"] == "instant"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cpus", "small", 1), 'there is no queue "cpus"; did you mean "cpu"?'),
        (("cpu", "x", 1), 'queue "cpu" has no resource "x"; it has ["small"]'),
        (("cpu", "small", 0), "count is 0, but must be 1 to 100,000"),
        (("cpu", "small", 100_001), "count is 100001"),
        (("a b", "small", 1), 'queue "a b": a name is'),
    ],
)
def test_a_wrong_argument_is_refused(arguments, message):
    with pytest.raises(InvalidInput) as refusal:
        Fleet("lab", {"cpu": {"small": GOOD}, "a b": {"small": GOOD}}).request(*arguments)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"q": {\n"r": {},}}', "line 2, column"),
        (b"", "is not JSON"),
        (b'{"\xe9": 1}', "is not JSON in UTF-8"),
        (b"[" * 100_000, "is not JSON"),
        (b"[]", "must be an object"),
        (b'{"q": []}', 'queue "q" is []'),
        (b'{"q": {"r": 1}}', 'resource "r": 1 is not an object'),
        (b'{"q": {}, "q": {}}', 'the key "q" is given twice'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_config_is_refused(tmp_path, content, message):
    (tmp_path / "c.json").write_bytes(content)
    with pytest.raises(InvalidInput) as refusal:
        Fleet("lab", tmp_path / "c.json").request("q", "r", 1)
    assert str(refusal.value).startswith(str(tmp_path / "c.json"))
    assert message in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "c.json").write_text(json.dumps({"q": {"r": run_instances()}}), encoding)
    assert Fleet("lab", tmp_path / "c.json").request("q", "r", 2)["MaxCount"] == 2


@pytest.mark.parametrize("override", [{"Type": "maintain"}, {"TagSpecifications": {"Tags": []}}])
def test_an_override_that_could_lose_instances_is_refused(override):
    fleet = Fleet("lab", {"q": {"r": GOOD}}, create_fleet_overrides={"q": {"r": override}})
    with pytest.raises(InvalidInput, match=f'resource "r": "{next(iter(override))}" is'):
        fleet.request("q", "r", 1)


def test_an_override_that_nothing_uses_gets_a_warning(caplog):
    Fleet("lab", {"q": {"r": GOOD}}, run_instances_overrides={"q": {"r": {"KeyName": "k"}}})
    assert 'queue "q", resource "r": unused' in caplog.text


def test_run_instances_needs_no_instance_types():
    assert (
        Fleet("lab", {"q": {"r": {"Api": "run-instances"}}}).request("q", "r", 2)["MaxCount"] == 2
    )


def test_an_unknown_strategy_is_passed_on_with_a_warning(caplog):
    fleet = Fleet("lab", {"q": {"r": GOOD | {"AllocationStrategy": "greenest"}}})
    assert fleet.request("q", "r", 1)["OnDemandOptions"]["AllocationStrategy"] == "greenest"
    assert 'resource "r": passing on the unknown "AllocationStrategy" "greenest"' in caplog.text
