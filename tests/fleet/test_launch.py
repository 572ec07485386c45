"""Launching through the real SDK, against an EC2 that is short, slow or silent."""

import json
import logging
import re
import signal
import subprocess
from datetime import UTC, datetime

import pytest
from botocore.config import Config

from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.fleet import Fleet
from batchyard.fleet.ec2 import Ec2, InstanceStatus
from batchyard.fleet.shortfall import explain
from fleet.elastic import BATCHYARD
from fleet.fake_ec2 import LAUNCHES, LostAnswer, Refusal

pytestmark = pytest.mark.slow

NO_RETRIES = Config(retries={"total_max_attempts": 1})
each_resource = pytest.mark.parametrize("resource", ["single", "narrow", "wide"])


def ids(launch):
    return {instance.id for instance in launch.instances}


def failing(error, *actions, times=1):
    """A callback for the fake that raises at the first calls of these actions."""
    left = iter(range(times))

    def callback(action, _):
        if action in actions and next(left, None) is not None:
            raise error

    return callback


def launch_flags(config, resource="single"):
    where = ["--config", str(config), "--cluster=lab", "--queue=q", f"--resource={resource}"]
    return ["launch", *where, "--count=2"]


@each_resource
def test_a_launch_returns_ids_addresses_host_names_and_times(ec2, config, resource):
    launch = Fleet("lab", config).launch("q", resource, 3)

    assert launch.shortfall is None
    assert ids(launch) == ec2.running() and len(launch.instances) == 3
    for instance in launch.instances:
        assert instance.private_ip.startswith("127.77.")
        assert instance.hostname == "ip-" + instance.private_ip.replace(".", "-")
        assert abs(datetime.now(UTC) - instance.launch_time).total_seconds() < 600


@each_resource
@pytest.mark.parametrize(("all_or_nothing", "kept"), [(False, 2), (True, 0)])
def test_a_partial_launch_is_kept_unless_all_were_needed(
    ec2, config, resource, all_or_nothing, kept
):
    ec2.capacity[f"lab-q-{resource}"] = 2

    launch = Fleet("lab", config).launch("q", resource, 3, all_or_nothing=all_or_nothing)

    assert launch.shortfall.kind == "capacity"
    assert ids(launch) == ec2.running() and len(launch.instances) == kept
    assert len(launch.returned) == (2 if all_or_nothing and resource == "wide" else 0)


@pytest.mark.parametrize("resource", ["single", "wide"])
@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("SpotMaxPriceTooLow", "capacity"),
        ("VcpuLimitExceeded", "quota"),
        ("InvalidSubnetID.NotFound", "setting"),
    ],
)
def test_the_result_tells_capacity_from_a_quota_and_a_setting(ec2, config, resource, code, kind):
    ec2.capacity[f"lab-q-{resource}"], ec2.shortage = 0, code

    shortfall = Fleet("lab", config).launch("q", resource, 1).shortfall

    assert (shortfall.kind, shortfall.code) == (kind, code)


def test_among_a_fleets_errors_the_cause_wins_over_the_missed_minimum():
    shortfall = explain([("UnfulfillableCapacity", "no"), ("InvalidAMIID.NotFound", "gone")])
    assert str(shortfall) == "setting (InvalidAMIID.NotFound): gone (also UnfulfillableCapacity)"


def test_a_missing_template_or_a_wrong_override_is_a_wrong_setting(ec2, config):
    assert Fleet("other", config).launch("q", "single", 1).shortfall.kind == "setting"

    fleet = Fleet("lab", config, run_instances_overrides={"q": {"single": {"Keyname": "k"}}})
    shortfall = fleet.launch("q", "single", 1).shortfall
    assert shortfall.kind == "setting" and "Keyname" in shortfall.message


def test_a_slow_address_is_waited_for_even_through_throttling(ec2, config):
    ec2.unlisted_for = ec2.addressless_for = 1
    ec2.before = failing(Refusal("RequestLimitExceeded", 503), "DescribeInstances")

    launch = Fleet("lab", config, sdk_config=NO_RETRIES).launch("q", "wide", 2)

    assert launch.shortfall is None and ids(launch) == ec2.running()
    assert ec2.count("DescribeInstances") == 4


def test_an_instance_that_never_gets_an_address_is_terminated_once_ec2_knows_it(ec2, config):
    ec2.unlisted_for = 100
    ec2.before = failing(Refusal("InvalidInstanceID.NotFound"), "TerminateInstances", times=3)

    launch = Fleet("lab", config, address_wait=1).launch("q", "wide", 2)

    assert (launch.instances, launch.shortfall.code) == ((), "NoAddress")
    assert set(launch.returned) == set(ec2.launched()) and not ec2.running()


def test_instances_that_may_not_be_listed_are_given_back_at_once(ec2, config):
    ec2.before = failing(Refusal("UnauthorizedOperation", 403), "DescribeInstances")

    launch = Fleet("lab", config).launch("q", "wide", 2)

    assert (launch.shortfall.kind, len(launch.returned)) == ("setting", 2)


def test_instances_that_cannot_be_given_back_are_reported(ec2, config):
    ec2.capacity["lab-q-wide"] = 1
    ec2.before = failing(Refusal("UnauthorizedOperation", 403), "TerminateInstances")

    launch = Fleet("lab", config).launch("q", "wide", 2, all_or_nothing=True)

    assert (launch.returned, set(launch.stranded)) == ((), ec2.running())


def test_an_instance_that_ends_as_it_starts_is_not_handed_out(ec2, config):
    def reclaim(action, _):
        if action == "CreateFleet":
            ec2.end(min(ec2.running()))

    ec2.after = reclaim
    launch = Fleet("lab", config).launch("q", "wide", 2)

    assert ids(launch) == ec2.running() and len(launch.instances) == 1
    assert launch.shortfall.kind == "capacity"


def test_instances_beyond_the_count_are_given_back(ec2, config):
    fleet = Fleet("lab", config, run_instances_overrides={"q": {"single": {"MaxCount": 3}}})
    assert ids(fleet.launch("q", "single", 1)) == ec2.running() and len(ec2.running()) == 1


@pytest.mark.parametrize("resource", ["single", "wide"])
@pytest.mark.parametrize("tries", [1, 2])
def test_a_lost_answer_launches_nothing_twice(ec2, config, resource, tries):
    ec2.after = failing(LostAnswer(), *LAUNCHES)
    sdk_config = Config(retries={"total_max_attempts": tries})

    launch = Fleet("lab", config, sdk_config=sdk_config).launch("q", resource, 2)

    assert ec2.count(*LAUNCHES) == tries
    assert launch.shortfall is None and ids(launch) == set(ec2.launched())


def test_the_command_run_again_after_a_kill_finishes_the_same_launch(ec2, config, command):
    def kill(*_):
        process.kill()
        ec2.after = lambda *_: None

    ec2.after = kill
    process = subprocess.Popen([*BATCHYARD, "fleet", *launch_flags(config)])
    assert process.wait() == -9

    printed = command(*launch_flags(config))
    assert {line.split()[0] for line in printed.splitlines()} == set(ec2.launched())

    result = json.loads(command(*launch_flags(config), "--json"))
    assert len(result["instances"]) == 2 and len(ec2.launched()) == 4


def test_the_command_run_again_after_an_outage_finishes_the_same_launch(ec2, config, command):
    ec2.after = failing(LostAnswer(), "RunInstances", "DescribeInstances", times=2)
    with pytest.raises(BatchyardError, match=r"got 0 of 2 instances: service \(NoAnswer\)"):
        command(*launch_flags(config), "--retries=0")

    assert len(command(*launch_flags(config)).splitlines()) == len(ec2.launched()) == 2


def test_a_repeated_launch_gives_the_instances_that_are_left(ec2, config):
    fleet = Fleet("lab", config)
    ended, *left = ids(fleet.launch("q", "single", 3, token="again"))
    ec2.end(ended, "Client.VolumeLimitExceeded")

    launch = fleet.launch("q", "single", 3, token="again")

    assert ids(launch) == set(left) == ec2.running()
    assert (launch.shortfall.kind, launch.shortfall.code) == ("quota", "InstanceEnded")


def test_a_token_that_is_given_for_another_request_yields_nothing(ec2, config):
    fleet = Fleet("lab", config)
    first = fleet.launch("q", "narrow", 1, token="again")

    launch = fleet.launch("q", "wide", 1, token="again")

    assert (launch.instances, launch.shortfall.kind) == ((), "setting")
    assert ec2.running() == ids(first)


def test_the_command_starts_afresh_when_ec2_has_forgotten_what_it_began(ec2, config, command):
    ec2.after = failing(LostAnswer(), "RunInstances", "DescribeInstances", times=2)
    with pytest.raises(BatchyardError):
        command(*launch_flags(config), "--retries=0")
    for id in ec2.running():
        ec2.end(id)
    ec2.unlisted_for = 100

    assert len(command(*launch_flags(config)).splitlines()) == len(ec2.running()) == 2


def test_ctrl_c_gives_instances_back_and_the_next_command_starts_afresh(ec2, config, command):
    def interrupt(action, _):
        if action == "DescribeInstances":
            process.send_signal(signal.SIGINT)
            ec2.before = lambda *_: None

    ec2.before, ec2.unlisted_for = interrupt, 100
    process = subprocess.Popen(
        [*BATCHYARD, "fleet", *launch_flags(config, "wide")],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.wait() != 0
    assert len(ec2.launched()) == 2 and not ec2.running()

    ec2.unlisted_for = 0
    assert len(command(*launch_flags(config, "wide")).splitlines()) == len(ec2.running()) == 2


def test_calls_go_through_the_proxy(ec2, config, command, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_EC2", "http://127.0.0.1:9")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    command(*launch_flags(config), "--proxy", ec2.url)
    assert len(ec2.running()) == 2


def halve(operation, request, client):
    assert operation == "RunInstances"
    return client.run_instances(**request | {"MaxCount": request["MaxCount"] // 2})


def test_a_hook_replaces_the_launch_call(ec2, config, command):
    assert len(Fleet("lab", config, hook=halve).launch("q", "single", 4).instances) == 2

    with pytest.raises(BatchyardError, match="got 1 of 2"):
        command(*launch_flags(config), "--hook=fleet.test_launch:halve")
    with pytest.raises(InvalidInput, match="give MODULE:FUNCTION"):
        command(*launch_flags(config), "--hook=fleet.test_launch:nothing")


def test_log_lines_carry_the_job_and_the_request_id(ec2, config, caplog):
    ec2.capacity["lab-q-single"] = 0
    with caplog.at_level(logging.INFO, "batchyard.fleet"):
        launch = Fleet("lab", config).launch("q", "single", 1, job="42")

    assert launch.request_id == "req-1"
    assert re.search("job=42 request=req-1 .*InsufficientInstanceCapacity", caplog.text)


def test_one_unknown_id_does_not_keep_the_others_running(ec2, config):
    launched = ids(Fleet("lab", config).launch("q", "single", 5))
    assert list(Ec2("lab", None).terminate([*launched, "i-0000"])) == ["i-0000"]
    assert not ec2.running()


def test_the_address_is_that_of_the_first_network_card():
    cards = [
        {"PrivateIpAddress": f"10.0.0.{n}", "Attachment": {"DeviceIndex": 0, "NetworkCardIndex": n}}
        for n in (1, 0, 2)
    ]
    described = {"InstanceId": "i-1", "LaunchTime": 0, "PrivateIpAddress": "10.0.0.1"}
    assert (
        InstanceStatus.of(described | {"NetworkInterfaces": cards}).instance.private_ip
        == "10.0.0.0"
    )


@pytest.mark.parametrize(("room", "kept"), [(5, 5), (3, 0)])
def test_a_large_launch_goes_in_parts_that_outlast_throttling(ec2, config, monkeypatch, room, kept):
    monkeypatch.setattr("batchyard.fleet.launch.MOST_INSTANCES", 2)
    ec2.capacity["lab-q-single"] = room

    def throttle_the_second(action, _):
        if action in LAUNCHES and ec2.count(*LAUNCHES) == 2:
            raise Refusal("RequestLimitExceeded", 503)

    ec2.before = throttle_the_second
    fleet = Fleet("lab", config, sdk_config=NO_RETRIES)

    launch = fleet.launch("q", "single", 5, all_or_nothing=True, token="t")

    assert ids(launch) == ec2.running() and len(launch.instances) == kept
    assert max(int(params.get("MaxCount", 0)) for _, params in ec2.calls) == 2
    if kept:
        assert ids(fleet.launch("q", "single", 5, all_or_nothing=True, token="t")) == ids(launch)
    else:
        assert (launch.shortfall.kind, len(launch.returned)) == ("capacity", 2)
