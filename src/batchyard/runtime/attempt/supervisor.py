"""The supervisor: a process that gets one attempt's image, packages, mounts and secrets.

Getting them blocks, so the worker cannot do it. The supervisor then becomes the job, or stays to
look after the job's container.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import json
import os
from contextlib import suppress
from shutil import which

from ..base import files
from ..base.errors import FailAttempt
from ..containers import calls, entry
from ..process import script
from ..python.interpreter import CHANNEL
from ..setup import conda, mounts, requirements, secrets
from ..setup.order import Order


def surroundings(
    order: Order, inherited: dict[str, str], hidden: dict[str, str], places: list[mounts.Place]
) -> tuple[dict[str, str], str]:
    """For a job outside a container of ours: its environment, and its requirements' folder."""
    attempt = order.attempt
    environment = script.surroundings(attempt, inherited) | hidden
    environment |= mounts.variables(places)
    packages = requirements.install_here(order, environment)
    if cwd := mounts.cwd_of(order, places) or order.provisions.get("cwd"):
        attempt["cwd"] = cwd
    environment |= script.own_variables(attempt, order.scratch)
    for name, folder in requirements.search_paths(packages).items():
        environment[name] = ":".join(filter(None, [folder, environment.get(name)]))
    return environment, packages


def _become_job(order: Order, hidden: dict[str, str], places: list[mounts.Place]) -> None:
    attempt = order.attempt
    environment, packages = surroundings(order, dict(os.environ), hidden, places)
    if "call" in attempt:
        command = calls.command(order, attempt["call"]["python"], packages)
        if "placed" in order.provisions and not which("bash"):
            command = entry.under_sh(command)
    elif "placed" in order.provisions:
        lines = entry.script_lines(attempt, order.private, order.box)
        files.write_whole(f"{order.box}/entry", os.fsencode(lines))
        command = ["sh", f"{order.box}/entry"]
    else:
        command, exported = script.shell_command(attempt, order.private, order.box)
        environment |= exported
    if "cwd" in order.provisions and not os.path.isdir(attempt["cwd"]):
        raise FailAttempt("setup", f'its cwd "{attempt["cwd"]}" is not a folder in its image')
    os.chdir(environment["PWD"])
    for signal in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(signal, _signal.SIG_DFL)
    order.tell(running=True)
    try:
        os.execvpe(command[0], command, environment)
    except FileNotFoundError:
        raise FailAttempt("setup", f'its shell "{command[0]}" is not on PATH') from None


def _keep(order: Order) -> int:
    os.makedirs(order.box)
    conda.finish(order)
    hidden, secret_files = secrets.deliver(order)
    if order.provisions.get("placed"):
        from ..containers.sidecar import run_as_sidecar

        return run_as_sidecar(order, hidden, secret_files)
    if "placed" in order.provisions:
        files.write_whole(f"{order.box}/started", b"")
        for path, file in secret_files.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with suppress(FileNotFoundError):
                os.unlink(path)
            os.symlink(file, path)
    if "placed" in order.provisions or "image" not in order.provisions:
        _become_job(order, hidden, mounts.attach(order, engine=""))
    from ..containers.contained import run_contained

    return run_contained(order, hidden, secret_files)


def main() -> None:
    os.set_inheritable(CHANNEL, False)
    # Daemons that an engine or a mount starts are not the job's, and must not be ended with it.
    del os.environ["BATCHYARD_ATTEMPT"]
    with open(CHANNEL, "rb", closefd=False) as channel:
        order = Order(**json.loads(channel.readline()))
    code = 1
    try:
        code = _keep(order)
    except FailAttempt as refusal:
        order.tell(failure=[refusal.status, refusal.message])
    except (OSError, ValueError) as error:
        order.tell(failure=["setup", str(error).encode(errors="replace").decode()])
    os._exit(code)
