"""`batchyard gbatch`: python-batch's command line, for its config files."""

import json
import os
import re
import sys
from contextlib import nullcontext
from typing import Any

import click
import msgspec

from batchyard.core.errors import InvalidInput
from batchyard.gbatch.config import Config, Container, keys_of, project_of, read_config, warn
from batchyard.gbatch.job import render
from batchyard.gbatch.objections import objections
from batchyard.readers.nodes import Faults
from batchyard.readers.text import quoted


class _AbseilCommand(click.Command):
    """Also takes flags as python-batch's library does: -flag, --noflag and --flag=false."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {str(p.name): p for p in self.params if isinstance(p, click.Option)}
        switches = {name for name, option in options.items() if option.is_flag}
        plain: list[str] = []
        for word in args:
            match = re.fullmatch(r"(?s)--?(no)?(\w+)(=.*)?", word)
            no, name, value = match.groups("") if match else ("", "", "")
            if name in switches and not (no and value):
                plain = [each for each in plain if each != f"--{name}"]
                if not no and (not value or click.BOOL.convert(value[1:], options[name], ctx)):
                    plain.append(f"--{name}")
            else:
                plain.append(f"--{name}{value}" if name in options and not no else word)
        return super().parse_args(ctx, plain)


@click.command(cls=_AbseilCommand)
@click.option("--config_file", required=True, type=click.Path(), help="A python-batch config.")
@click.option("--create_job", is_flag=True, help="Create the job, and print the service's answer.")
@click.option("--list_jobs", is_flag=True, help="List the jobs in the config's region.")
@click.option("--delete_job", metavar="NAME", help="Stop that job, and erase it.")
@click.option("--project_id", metavar="ID", help="In place of GOOGLE_CLOUD_PROJECT and the file's.")
@click.option("--volumes", metavar='"BUCKET:PATH ..."', help="In place of the file's volumes.")
@click.option("--pubsub", is_flag=True, help="Fill a queue with the tasks' ids, from 0.")
@click.option(
    "--previous_job_id", metavar="ID", help="Take the ids that are left in that job's queue."
)
@click.option("--debug", is_flag=True, help="Show the config as it was read; make no queue.")
def gbatch(config_file: str, project_id: str | None, volumes: str | None, **flags: Any) -> None:
    """Print the Google Batch job of a python-batch config, or create, list or delete jobs.

    With no action it needs neither credentials nor a network. `batchyard run CONFIG` runs the
    same file on any target.
    """
    actions = [f"--{name}" for name in ("create_job", "list_jobs", "delete_job") if flags[name]]
    if len(actions) > 1:
        raise InvalidInput(f"{' and '.join(actions)} do not go together; give one")
    warnings = Faults(config_file)
    config = read_config(config_file, {"volumes": volumes} if volumes else {}, warnings)
    if not (project := project_of(project_id, config)):
        raise InvalidInput(
            f"{config_file}: it names no project; add project_id, or give --project_id"
        )
    if flags["debug"]:
        shown = msgspec.to_builtins(config, enc_hook=str) | {"project_id": project}
        if config.container:
            shown["container"] = {key: shown["container"][key] for key in keys_of(Container)}
        del shown["lines"]
        print(json.dumps(shown, indent=2), file=sys.stderr)
    if flags["list_jobs"] or flags["delete_job"]:
        _manage(config, project, flags["delete_job"])
    else:
        _make(config, project, warnings, flags)


def _manage(config: Config, project: str, doomed: str | None) -> None:
    from batchyard.gbatch.service import Service

    service = Service(project, config.region)
    if doomed:
        service.delete(doomed)
        _say(f"job {quoted(doomed)} is being deleted")
    else:
        for name, state in service.states():
            print(f"{name}\t{state}")


def _make(config: Config, project: str, warnings: Faults, flags: dict[str, Any]) -> None:
    for volume in config.volumes:
        if "://" not in volume.source:
            cause = "is a folder, which only `run` can mount; name a bucket"
            raise InvalidInput(f"--volumes: {quoted(volume.source)} {cause}")
    job_id = config.job_prefix + os.urandom(4).hex()
    previous = (flags["previous_job_id"] or "").rpartition("/")[2]
    job = render(config, project, job_id, previous or job_id)
    for key, cause in objections(config, project, job_id, len(json.dumps(job))):
        warnings.add(config.line(key), cause)
    warn(warnings)
    if flags["create_job"]:
        if flags["pubsub"] and flags["debug"] and not previous:
            _say("--debug makes no queue, so the tasks will find none")
        job = _create(config, project, job_id, previous, flags["pubsub"] and not flags["debug"])
    print(json.dumps(job, indent=2))


def _create(config: Config, project: str, job_id: str, previous: str, pubsub: bool) -> Any:
    from batchyard.gbatch.service import Service

    service = Service(project, config.region)
    topic = service.queue_of(previous) if previous else job_id
    with service.new_queue(job_id, config.task_count) if pubsub and not previous else nullcontext():
        job = service.create(job_id, render(config, project, job_id, topic))
    _say(f"created job {job_id}" + f", on the queue of topic {topic}" * bool(pubsub or previous))
    return job


def _say(message: str) -> None:
    print(message, file=sys.stderr)
