"""Works out what `up` would do, from the flags, the target and what is deployed. It only reads."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from batchyard.core.errors import InvalidInput
from batchyard.readers.settings import Setting, read_settings
from batchyard.readers.text import listed, quoted

from . import disks
from .account import Account
from .choices import DEFAULT_PREFIX, MOST_SUBNETS, Choices, changed, check_prefix, restored
from .names import LOG_GROUP, Json
from .stack import STUCK, Stack, State
from .template import queues, target, template

Say = Callable[[str], None]


class Site:
    """Which stack is meant. What the flags leave open, the target of that name says."""

    def __init__(
        self, name: str, prefix: str | None, region: str | None, profile: str | None
    ) -> None:
        if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            raise InvalidInput(f"--target {quoted(name)}: use letters, digits, - and _")
        found = read_settings(os.getcwd(), os.environ).targets.get(name, {})
        self.name = name
        self.written = {key[0]: setting for key, setting in found.items() if len(key) == 1}
        group = self._text("log_group")
        own = group.removeprefix(LOG_GROUP) if group.startswith(LOG_GROUP) else DEFAULT_PREFIX
        self.prefix = own if prefix is None else prefix
        check_prefix(self.prefix)
        self.profile = profile
        self._region = region or self._text("region")

    def _text(self, key: str) -> str:
        return str(self.written[key].value) if key in self.written else ""

    def account(self) -> Account:
        profile = self.profile or self._text("profile")
        return Account(profile, self._text("credentials_file"), self._region)


@dataclass
class Plan:
    choices: Choices
    template: Json
    state: State | None = None
    deployed: Json = field(default_factory=dict)
    """The template of a stack that came up."""
    settings: dict[str, str | None] = field(default_factory=dict)
    """What to write into the target, and with None what to remove from it."""
    warnings: list[str] = field(default_factory=list)

    def changes(self) -> list[tuple[str, str, str]]:
        """A verb, the part's name and its type."""
        old, new = self.deployed.get("Resources", {}), self.template["Resources"]
        verbs = {name: "add" for name in new if name not in old}
        verbs |= {name: "change" for name in new if old.get(name, new[name]) != new[name]}
        verbs |= {name: "remove" for name in old if name not in new}
        return [(verb, name, (old | new)[name]["Type"]) for name, verb in verbs.items()]

    def before(self) -> Choices | None:
        return restored(self.deployed, self.choices.prefix) if self.deployed else None


def without_account(site: Site, given: Mapping[str, Any]) -> Plan:
    choices = changed(Choices(prefix=site.prefix), given)
    if bool(choices.vpc) != bool(choices.subnets):
        raise InvalidInput("with no AWS account to ask, --vpc and --subnet must be given together")
    return Plan(choices, template(choices))


def make(site: Site, given: Mapping[str, Any], account: Account, stack: Stack) -> Plan:
    _check_target(site, account)
    state, deployed, before = stack.state(), {}, None
    if state:
        found = stack.template(state)
        theirs = restored(found, stack.name)
        if state.status == "UPDATE_ROLLBACK_FAILED":
            raise InvalidInput(f'the stack "{stack.name}" cannot be changed. {STUCK}')
        if state.status == "DELETE_FAILED":
            raise InvalidInput(f'the stack "{stack.name}" is half removed; run `down` first')
        if not state.never_came_up:
            deployed, before = found, theirs
    choices = changed(before or Choices(prefix=site.prefix), given)
    _check_queue(site, choices, before)
    if before and account.bucket(before) != account.bucket(choices):
        raise InvalidInput(
            f'the stack "{stack.name}" has the bucket "{account.bucket(before)}", which cannot be '
            "renamed; run `down` first, which keeps your data"
        )
    if not choices.disk_per_vcpu:
        choices = changed(choices, {"machines": {}})
    elif not (before and before.machines and before.instance_types == choices.instance_types):
        machines = account.machines(disks.patterns(choices.instance_types))
        choices = changed(choices, {"machines": machines})
    warnings: list[str] = []
    if "vpc" in given or "subnets" in given:
        choices = changed(choices, _network(account, given, before, warnings.append))
    if before and before.vpc != choices.vpc:
        raise InvalidInput(
            f'the stack "{stack.name}" cannot move to another VPC; run `down` first, which keeps '
            "your data, or choose another --prefix and --target"
        )
    if not before and not choices.vpc:
        choices = changed(choices, {"zones": account.zones()})
    if not before or before.bucket_exists:
        choices = changed(choices, {"bucket_exists": account.has_bucket(choices)})
    if choices.min_vcpus:
        warnings.append(f"{choices.min_vcpus:,} vCPUs stay on, and are billed, while no job runs.")

    place = (account.region, account.bucket(choices))
    wanted = target(choices, *place) | ({"profile": site.profile} if site.profile else {})
    earlier = target(before, *place) if before else {}
    settings = _settings(site.written, wanted, earlier, warnings.append)
    return Plan(choices, template(choices), state, deployed, settings, warnings)


def _check_target(site: Site, account: Account) -> None:
    """A target that leads somewhere else is somebody's way to their jobs."""
    region = account.region
    for key, value in {"backend": "aws-batch", "region": region}.items():
        if (setting := site.written.get(key)) and setting.value != value:
            raise InvalidInput(
                f"{setting.origin}: target {quoted(site.name)} has the {key} "
                f"{quoted(str(setting.value))}, not {quoted(value)}; name another with --target"
            )
    if workdir := site.written.get("workdir"):
        owner = re.match(rf"s3://{site.prefix}-(\d{{12}})-", str(workdir.value))
        if owner and owner[1] != account.id:
            raise InvalidInput(
                f"{workdir.origin}: target {quoted(site.name)} is in account {owner[1]}, and these "
                f"credentials are for {account.id}; give another --profile or --target"
            )


def _check_queue(site: Site, choices: Choices, before: Choices | None) -> None:
    names = [queues(each)["queue"] for each in (choices, before or choices)]
    if (setting := site.written.get("queue")) and setting.value not in names:
        raise InvalidInput(
            f"{setting.origin}: target {quoted(site.name)} has the queue "
            f"{quoted(str(setting.value))}, not {quoted(names[0])}; name another with --target, "
            "or that queue with --queue"
        )


def _settings(
    written: Mapping[str, Setting],
    wanted: Mapping[str, str],
    earlier: Mapping[str, str],
    warn: Say,
) -> dict[str, str | None]:
    """A value that the user has set to something of their own stays."""
    changes: dict[str, str | None] = {}
    for key in dict.fromkeys([*wanted, "spot_queue"]):
        setting, value = written.get(key), wanted.get(key)
        if (setting.value if setting else None) == value:
            continue
        queue = (earlier or wanted)["queue"]
        ours = (queue, f"{queue}-spot") if key == "spot_queue" else (earlier.get(key),)
        if not setting or setting.value in ours or key in ("profile", "instance_disk"):
            changes[key] = value
        elif value:
            warn(f"{setting.origin}: your {key} stays; the stack's is {quoted(value)}.")
    return changes


def _network(
    account: Account, given: Mapping[str, Any], before: Choices | None, warn: Say
) -> dict[str, Any]:
    vpc, ids = given.get("vpc", ""), given.get("subnets", ())
    if not vpc and not ids:
        return {"vpc": "", "subnets": ()}
    if before and before.vpc == vpc and "subnets" not in given:
        return {}
    subnets = account.subnets(vpc, ids)
    vpcs = sorted({subnet.vpc for subnet in subnets} | ({vpc} if vpc else set()))
    if len(vpcs) > 1:
        raise InvalidInput(f"--subnet: they must be in one VPC, and these are {listed(vpcs)}")
    way = "a NAT gateway, or an internet gateway and public addresses at launch"
    if not ids:
        usable = [subnet for subnet in subnets if subnet.has_way_out]
        subnets = ([subnet for subnet in usable if subnet.is_private] or usable)[:MOST_SUBNETS]
        if not subnets:
            raise InvalidInput(
                f"--vpc: no subnet of {vpc} has a way out ({way}); if it has VPC endpoints instead, "
                "name the subnets with --subnet"
            )
    if closed := [subnet.id for subnet in subnets if not subnet.has_way_out]:
        warn(
            f"There is no way out of {', '.join(closed)} ({way}). Without VPC endpoints, machines "
            "there cannot join, and jobs wait as RUNNABLE."
        )
    if dear := [subnet.id for subnet in subnets if subnet.pays_for_s3]:
        warn(
            f"Machines in {', '.join(dear)} reach S3 through a NAT gateway, which bills every byte "
            "(about $45 a TB). Add a gateway endpoint for S3 to their route tables: it is free."
        )
    return {"vpc": vpcs[0], "subnets": tuple(subnet.id for subnet in subnets)}
