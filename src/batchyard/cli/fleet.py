"""The `batchyard fleet` commands."""

import functools
import hashlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.fleet import reconcile as reconciling
from batchyard.fleet import resume as resuming
from batchyard.fleet import slurm
from batchyard.fleet.cluster import Access, Cluster
from batchyard.fleet.config import check_name
from batchyard.fleet.launch import ADDRESS_WAIT, Launch, Launcher, Order, check_token
from batchyard.fleet.shortfall import SPENT_TOKEN
from batchyard.fleet.slurm_conf import Timers, write_folder
from batchyard.fleet.state import lasting_token
from batchyard.fleet.status import read_status

log = logging.getLogger("batchyard.fleet")

_DEFAULT_NODES = 10

_folder_option = click.option(
    "--dir",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="/opt/batchyard/fleet",
    envvar="BATCHYARD_FLEET_DIR",
    show_default=True,
    help="The cluster's folder, which slurm-conf writes.",
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _seconds(flag: str, default: float, help: str, least: int = 1) -> Callable[[Any], Any]:
    # Slurm keeps these timers in 16 bits.
    kind = click.IntRange(least, 65_000)
    return click.option(
        flag, type=kind, default=int(default), show_default=True, metavar="SECONDS", help=help
    )


def _access_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that make up an `Access`, and pass that as the first argument."""

    @functools.wraps(command)
    def with_access(**given: Any) -> None:
        fields = {name: given.pop(name) for name in Access.__struct_fields__}
        for name in ("config", "run_instances_overrides", "create_fleet_overrides"):
            fields[name] = fields[name] and os.path.abspath(fields[name])
        check_name("cluster", fields["cluster"])
        command(Access(**fields), **given)

    beside = "[default: %s_overrides.json beside the config, if it is there]"
    options = [
        click.option("--config", required=True, metavar="FILE", help="The fleet-config.json."),
        click.option("--cluster", required=True, metavar="NAME", help="The cluster's name."),
        click.option("--run-instances-overrides", metavar="FILE", help=beside % "run_instances"),
        click.option("--create-fleet-overrides", metavar="FILE", help=beside % "create_fleet"),
        click.option("--region", envvar="AWS_REGION", help="[default: the AWS SDK's]"),
        click.option("--retries", type=click.IntRange(0), help="How often a call is tried again."),
        click.option("--proxy", metavar="URL", help="A proxy for the calls to EC2."),
        click.option("--hook", metavar="MODULE:FUNCTION", help="Replaces the launch call."),
        _seconds("--address-wait", ADDRESS_WAIT, "Terminate an instance with no address by then."),
    ]
    wrapped: Callable[..., None] = with_access
    for option in reversed(options):
        wrapped = option(wrapped)
    return wrapped


@click.group()
@click.pass_context
def fleet(context: click.Context) -> None:
    """Run an elastic Slurm cluster on EC2."""
    # Slurm starts its programs with signals blocked, which would make this one hard to stop.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    handler = logging.StreamHandler(sys.stderr)
    layout = f"%(asctime)s {context.invoked_subcommand}[%(process)d] %(message)s"
    handler.setFormatter(logging.Formatter(layout, "%Y-%m-%dT%H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    context.call_on_close(lambda: log.removeHandler(handler))


@fleet.command()
@_access_options
@click.option("--queue", required=True, metavar="NAME", help="A queue in the config.")
@click.option("--resource", required=True, metavar="NAME", help="A resource of that queue.")
@click.option("--count", required=True, type=int, help="How many instances.")
@click.option("--all-or-nothing", is_flag=True, help="Keep none unless there are enough.")
@click.option("--token", help="Launches with the same token yield the same instances.")
@click.option("-n", "--dry-run", is_flag=True, help="Print the request, and call nothing.")
@_json_option
def launch(
    access: Access,
    queue: str,
    resource: str,
    count: int,
    all_or_nothing: bool,
    token: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Launch instances, and print their ids, addresses, host names and launch times."""
    order = functools.partial(
        Order, access.read_config().resource(queue, resource), count, all_or_nothing
    )
    parts = order(check_token(token)).parts()
    if dry_run:
        for part in parts:
            _print_json(part.request(access.cluster))
        return
    launcher = Launcher(access.cluster, access.connect(), access.load_hook(), access.address_wait)
    if token:
        _report(launcher.launch(order(token)), count, as_json)
        return

    import platformdirs

    requests = [part.request(access.cluster) for part in order("").parts()]
    same = msgspec.json.encode([launcher.ec2.region, *requests])
    folder = platformdirs.user_state_path("batchyard") / "launches"
    while True:
        with lasting_token(folder / hashlib.sha256(same).hexdigest()[:32]) as lasting:
            if lasting.unfinished:
                log.info("the same launch was cut short before, and this finishes it")
            result = launcher.launch(order(lasting.value))
            in_doubt = result.shortfall and result.shortfall.kind == "service"
            is_spent = result.returned or (
                result.shortfall and result.shortfall.code == SPENT_TOKEN
            )
            if not in_doubt or result.instances or is_spent:
                lasting.finish()
        # If all that the earlier launch gave has been terminated, this one starts afresh.
        if not (lasting.unfinished and is_spent and not result.instances):
            _report(result, count, as_json)
            return


def _report(result: Launch, count: int, as_json: bool) -> None:
    if as_json:
        _print_json(result)
    else:
        for each in result.instances:
            click.echo(f"{each.id} {each.private_ip} {each.hostname} {each.launch_time:%FT%TZ}")
    faults = []
    if result.shortfall:
        faults.append(f"got {len(result.instances)} of {count} instances: {result.shortfall}")
    if result.stranded:
        faults.append(f"terminate these yourself, as EC2 refused: {' '.join(result.stranded)}")
    if faults:
        is_setting = result.shortfall and result.shortfall.kind == "setting"
        raise (InvalidInput if is_setting else BatchyardError)("; ".join(faults))


@fleet.command("slurm-conf")
@_access_options
@_folder_option
@click.option(
    "--nodes",
    multiple=True,
    metavar="[QUEUE/RESOURCE=]N",
    help=f"The most nodes of each resource, or of one. Repeatable.  [default: {_DEFAULT_NODES}]",
)
@_seconds("--idle-time", 300, "Terminate a node that has been idle for so long.")
@_seconds("--boot-time", 600, "Give up on a node that has not booted by then.")
@_seconds("--shutdown-time", 60, "Leave a node unused for so long after it is powered down.")
@_seconds("--rest-time", 600, "Leave a resource alone for so long when EC2 refuses it.", least=0)
@click.option(
    "--boot-failures",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    help="Stop a resource when so many nodes in a row fail to boot.",
)
def slurm_conf(
    access: Access,
    folder: Path,
    nodes: tuple[str, ...],
    idle_time: int,
    boot_time: int,
    shutdown_time: int,
    rest_time: int,
    boot_failures: int,
) -> None:
    """Write Slurm's lines and the programs that it calls. Prints the line for slurm.conf."""
    counts: dict[str | None, int] = {None: _DEFAULT_NODES}
    for given in nodes:
        resource, _, number = given.rpartition("=")
        if not number.isdecimal() or len(number) > 9:
            raise InvalidInput(f"--nodes {given!r}: give a number, or QUEUE/RESOURCE=NUMBER")
        counts[resource or None] = int(number)
    timers = Timers(idle_time, boot_time, shutdown_time)
    node_sets = write_folder(
        folder, access, counts, timers, rest=rest_time, boot_failures=boot_failures
    )
    for each in node_sets:
        gpus = f", {each.gpus} GPUs" if each.gpus else ""
        click.echo(f"{each.names}: {each.cpus} CPUs, {each.memory:,} MiB{gpus}", err=True)
    click.echo("Put this line in slurm.conf, and restart slurmctld:", err=True)
    click.echo(f"Include {folder.absolute()}/nodes.conf")


@fleet.command()
@_folder_option
@click.argument("hostlist")
def resume(folder: Path, hostlist: str) -> None:
    """Launch instances for nodes. Slurm calls this."""
    jobs = slurm.read_jobs(os.environ.get("SLURM_RESUME_FILE"))  # first: the file is short-lived
    resuming.resume(Cluster(folder), slurm.expand(hostlist), jobs)


@fleet.command()
@_folder_option
@click.argument("hostlist")
def suspend(folder: Path, hostlist: str) -> None:
    """Terminate the instances of nodes. Slurm calls this."""
    resuming.suspend(Cluster(folder), slurm.expand(hostlist))


@fleet.command()
@_folder_option
def reconcile(folder: Path) -> None:
    """Terminate stray instances and mend nodes. Run it every minute."""
    reconciling.reconcile(Cluster(folder))


@fleet.command()
@_folder_option
@click.argument("resource", metavar="QUEUE/RESOURCE")
def release(folder: Path, resource: str) -> None:
    """Put a resting or stopped resource back in service."""
    reconciling.release(Cluster(folder), resource)


@fleet.command()
@_folder_option
@_json_option
def status(folder: Path, as_json: bool) -> None:
    """Show nodes beside instances."""
    found = read_status(Cluster(folder))
    if as_json:
        _print_json(found)
        return
    table = [["NODE", "STATE", "INSTANCE", "EC2 STATE", "ADDRESS", "REASON"]]
    for row in found.nodes:
        cells = [row.node, row.state, row.instance, row.instance_state, row.private_ip]
        reason = "".join(letter if letter.isprintable() else " " for letter in row.reason)
        table.append([*(cell or "-" for cell in cells), reason])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
    for hold in found.holds:
        how = f"rests until {hold.until:%FT%TZ}" if hold.until else "is held"
        click.echo(f"{hold.resource} {how}: {hold.reason}")


def _print_json(value: Any) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)).decode())
