"""`batchyard infra aws plan | up | down`: what they ask and say."""

import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.core.text import printable
from batchyard.infra import disks, target_file
from batchyard.infra import plan as planning
from batchyard.infra.account import NoAccount
from batchyard.infra.choices import MOST_THROUGHPUT, MOST_VCPUS, Choices, from_flags, restored
from batchyard.infra.plan import Plan, Site
from batchyard.infra.stack import Stack, State
from batchyard.infra.template import queues

Command = Callable[..., None]

_DEFAULT = Choices()
_yes_flag = click.option("-y", "--yes", is_flag=True, help="Do not ask.")


def _with(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda c, add: add(c), reversed(options), command)


def _many(flag: str, name: str, metavar: str, help: str) -> Callable[[Command], Command]:
    return click.option(flag, name, multiple=True, metavar=metavar, help=f"{help} Repeatable.")


_site_flags = _with(
    click.option(
        "--target", default="aws", metavar="NAME", help="In batchyard.toml. [default: aws]"
    ),
    click.option(
        "--prefix",
        metavar="NAME",
        help=f"Names the stack and its parts. [default: the target's, or {_DEFAULT.prefix}]",
    ),
    click.option("--region", metavar="NAME", help="[default: the target's, or the AWS SDK's]"),
    click.option("--profile", metavar="NAME", help="[default: the target's, or the AWS SDK's]"),
)
_choice_flags = _with(
    click.option(
        "--capacity",
        type=click.Choice(["on-demand", "spot", "both"]),
        help=f"With both, jobs that set `spot` run on Spot. [default: {_DEFAULT.capacity}]",
    ),
    _many(
        "--instance-type",
        "instance_types",
        "TYPE",
        "An EC2 type or family, such as c7i. [default: default_x86_64]",
    ),
    click.option(
        "--min-vcpus",
        type=click.IntRange(0, MOST_VCPUS),
        metavar="N",
        help="vCPUs that stay running, and billed, when idle. [default: 0]",
    ),
    click.option(
        "--max-vcpus",
        type=click.IntRange(1, MOST_VCPUS),
        metavar="N",
        help=f"For each queue. [default: {_DEFAULT.max_vcpus}]",
    ),
    click.option(
        "--disk", metavar="SIZE", help=f"The least for a machine. [default: {_DEFAULT.disk}GiB]"
    ),
    click.option(
        "--disk-per-vcpu",
        metavar="SIZE",
        help=f"For large machines. [default: {_DEFAULT.disk_per_vcpu}GiB]",
    ),
    click.option(
        "--disk-throughput",
        type=click.IntRange(0, MOST_THROUGHPUT),
        metavar="N",
        help="In MiB/s. [default: 0, which scales it to the machine]",
    ),
    click.option("--bucket", metavar="NAME", help="[default: PREFIX-ACCOUNT-REGION]"),
    click.option("--queue", metavar="NAME", help="[default: PREFIX]"),
    click.option("--vpc", metavar="ID", help="An existing VPC. [default: a new one]"),
    _many("--subnet", "subnets", "ID", "An existing subnet."),
    _many("--read-bucket", "read_buckets", "URL", "Jobs may read s3://BUCKET[/FOLDER]."),
    _many("--write-bucket", "write_buckets", "URL", "Jobs may read and write it."),
    _many("--secret", "secrets", "NAME", "Jobs may be given this secret."),
    _many("--job-policy", "job_policies", "ARN", "One more managed policy for jobs."),
)


@click.group()
def infra() -> None:
    """Set up a cloud for batchyard."""


@infra.group()
def aws() -> None:
    """Set up AWS Batch, as one CloudFormation stack."""


@aws.command()
@_site_flags
@_choice_flags
@click.option("--json", "as_json", is_flag=True, help="Print the template.")
def plan(as_json: bool, **flags: Any) -> None:
    """Show what `up` would do, and change nothing."""
    site, given = _site(flags), from_flags(flags)
    try:
        account = site.account()
    except NoAccount as error:
        _say(f"This is the plan for a new stack, as {error}.")
        planned, place = planning.without_account(site, given), ""
    else:
        planned = planning.make(site, given, account, Stack(account, site.prefix, _say))
        place = f" in account {account.id}, {account.region}"
    if as_json:
        print(json.dumps(planned.template, indent=2))
    else:
        lines = [f'The stack "{site.prefix}"{place}:', *_described(planned.choices), ""]
        lines += [f"{verb:7} {name:17} {kind}" for verb, name, kind in planned.changes()]
        lines += [] if planned.changes() else ["No part of it would change."]
        lines += [
            f"{'set' if value else 'unset':7} targets.{site.name}.{key} {value or ''}".rstrip()
            for key, value in planned.settings.items()
        ]
        print(printable("\n".join(lines)))
    for warning in planned.warnings:
        _say(warning)


@aws.command()
@_site_flags
@_choice_flags
@_yes_flag
def up(yes: bool, **flags: Any) -> None:
    """Make or change the stack, and write its target into batchyard.toml.

    A flag that is left out keeps the value that the stack has. An empty one, as in --secret '',
    empties its list.
    """
    site, given = _site(flags), from_flags(flags)
    account = site.account()
    stack = Stack(account, site.prefix, _say)
    _at_rest(stack)
    planned = planning.make(site, given, account, stack)
    path = target_file.path_in(os.getcwd())
    target_file.check(path, site.name, planned.settings)
    _say(f'The stack "{stack.name}" in account {account.id}, {account.region}:')
    for line in [*_described(planned.choices), *planned.warnings]:
        _say(line)
    before = planned.before()
    if before and _disturbs_jobs(planned, before) and not yes:
        if busy := account.busy_queues(queues(before).values()):
            _say(f"This replaces machines, and may end the unfinished jobs in {', '.join(busy)}.")
            _confirm("Go on?")
    with _going_on("up"):
        _deploy(planned, stack)
    if planned.settings:
        target_file.write(path, site.name, planned.settings)
        _say(f'Wrote the target "{site.name}" to {os.path.relpath(path)}.')
    _say(f"Check it with `batchyard doctor --on {site.name}`.")


@aws.command()
@_site_flags
@_yes_flag
def down(yes: bool, **flags: Any) -> None:
    """Remove the stack. A bucket that holds data is kept, and so is batchyard.toml."""
    site = _site(flags)
    account = site.account()
    stack = Stack(account, site.prefix, _say)
    state = _at_rest(stack)
    choices = restored(stack.template(state), stack.name) if state else None
    place = f"in account {account.id}, {account.region}"
    named = choices or Choices(prefix=site.prefix)
    bucket = f"s3://{account.bucket(named)}"
    try:
        has_bucket = account.has_bucket(named)
    except InvalidInput:
        has_bucket = False  # It is not ours.
    holds_data = has_bucket and account.bucket_holds_data(named)
    flag = named.bucket and f" --bucket {named.bucket}"
    kept = f"The bucket {bucket} holds data, and is kept. The next `up{flag}` uses it again."
    if choices:
        _say(f'This removes the stack "{stack.name}" {place}, with its machines, roles and logs.')
        if busy := account.busy_queues(queues(choices).values()):
            _say(f"It ends the unfinished jobs in {', '.join(busy)}.")
    else:
        _say(f'There is no stack "{stack.name}" {place}.')
    if has_bucket:
        _say(kept if holds_data else f"The bucket {bucket} is empty, and is removed.")
    if not state and (holds_data or not has_bucket):
        return
    if not yes:
        _confirm("Remove it?")
    if state:
        with _going_on("down"):
            stack.delete(state)
    if has_bucket and not holds_data and not account.remove_empty_bucket(named):
        _say(kept)
    _say("Removed.")


def _site(flags: dict[str, Any]) -> Site:
    return Site(*(flags.pop(name) for name in ("target", "prefix", "region", "profile")))


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _confirm(question: str) -> None:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        _say("")
        raise InvalidInput("nobody answered, so nothing was changed; give --yes to go on")
    if answer.strip().lower() not in ("y", "yes"):
        raise BatchyardError("nothing was changed")


@contextmanager
def _going_on(command: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _say(f"\nCloudFormation goes on by itself. Run `{command}` again to finish.")
        raise


def _at_rest(stack: Stack) -> State | None:
    state = stack.state()
    if state and state.is_changing:
        _say(f'Waiting for the stack "{stack.name}", which is {state.status}.')
        return stack.wait(state.id)
    return state


def _deploy(planned: Plan, stack: Stack) -> None:
    if planned.state and planned.deployed == planned.template:
        _say("It is up to date.")
    elif planned.state and planned.deployed:
        _say("Changing it.")
        stack.update(planned.state, planned.template)
    else:
        if planned.state:
            _say("Removing what is left of an attempt that failed.")
            stack.delete(planned.state)
        _say("Making it, which takes a few minutes.")
        stack.create(planned.template)


def _disturbs_jobs(planned: Plan, before: Choices) -> bool:
    """Batch scales in place, and replaces its machines for any other change to them."""
    after = planned.choices
    names = ("instance_types", "machines", "subnets", "queue")
    is_replacing = any(
        verb == "remove" or kind.endswith("LaunchTemplate") for verb, _, kind in planned.changes()
    )
    return is_replacing or any(getattr(before, name) != getattr(after, name) for name in names)


def _described(choices: Choices) -> list[str]:
    capacity = {"on-demand": "on demand", "spot": "Spot", "both": "on demand and Spot, each"}
    largest = max(disks.large_machines(choices), default=0)
    disk = disks.volume(choices, largest)
    rows = {
        "machines": f"{', '.join(choices.instance_types)}, with {choices.disk:,}GiB of disk",
        "largest": largest and f"{disk['VolumeSize']:,}GiB of disk at {disk['Throughput']:,}MiB/s",
        "capacity": f"{capacity[choices.capacity]} up to {choices.max_vcpus:,} vCPUs",
        "network": f"{choices.vpc}: {', '.join(choices.subnets)}" if choices.vpc else "its own VPC",
        "bucket": "kept from an earlier stack" if choices.bucket_exists else "",
        "jobs read": ", ".join(choices.read_buckets),
        "jobs write": ", ".join(choices.write_buckets),
        "secrets": ", ".join(choices.secrets),
        "policies": ", ".join(choices.job_policies),
    }
    return [f"  {name:11} {text}" for name, text in rows.items() if text]
