"""Runs an attempt in its image: decides what the container sees and is told, and hears it out."""

from __future__ import annotations

import os
from tempfile import TemporaryFile

from ..base import files
from ..base.errors import FailAttempt
from ..process import script
from ..protocol import SIDE_BY_SIDE
from ..setup import mounts, requirements
from ..setup.order import last_words, text_of
from . import calls, diagnosis, entry, limits
from .binds import Binds
from .container import Container, over_memory
from .engines import Engine, engine_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt
    from ..setup.order import Order

_MOST_BINDS = 200
"""Each takes the engine time, and room on its command line."""


def _show_inputs(order: Order, binds: Binds) -> None:
    attempt = order.attempt
    paths = [path for path, _, _ in attempt.get("reads", ())]
    if os.path.isdir(own := f"{order.slot}/{SIDE_BY_SIDE}"):
        binds.add(own, writable=True)
    if attempt.get("stage_in") == "copy":
        return
    if len(paths) <= _MOST_BINDS:
        before = dict(binds.table)
        binds.add_inputs(paths)
        if len(binds.table) - len(before) <= _MOST_BINDS:
            return
        binds.table = before
    gathered = f"{order.box}/inputs"
    for path in paths:
        files.mirror(path, gathered + path, calls.link_or_copy)
    binds.add(gathered)
    if "stage_in" not in attempt:
        values = attempt["inputs"].items()
        attempt["inputs"] = {name: script.mapped(v, gathered.__add__) for name, v in values}
    for folder, _, names in os.walk(own):
        for link in (f"{folder}/{name}" for name in names):
            target = gathered + os.readlink(link)
            os.unlink(link)
            os.symlink(target, link)


def _surroundings(attempt: Attempt, engine: Engine) -> dict[str, str]:
    """The image's own variables stand in for those that other jobs inherit."""
    devices = engine.visible_devices(attempt.get("devices", []))
    # The worker's marker lets a later driver find these processes too.
    passed = {n: os.environ[n] for n in ("BATCHYARD_WORKER", "USER") if n in os.environ}
    return script.surroundings(attempt | {"devices": devices}, passed)


class Contained:
    def __init__(self, order: Order, secrets: dict[str, str], secret_files: dict[str, str]) -> None:
        self._order, self._secrets = order, secrets
        self._engine = engine_for(order)
        self._image = self._engine.fetch(order)
        self._places = mounts.attach(order, self._engine.name)
        self._variables = _surroundings(order.attempt, self._engine)
        self._variables |= mounts.variables(self._places)
        self._secret_files = secret_files

    def _binds(self, box: str) -> Binds:
        """What both the job and the installer of its requirements see."""
        binds = Binds()
        os.makedirs(f"{box}/home")
        binds.add(box, writable=True)
        if path := self._order.provisions.get("scratch_mount"):
            os.makedirs(folder := f"{self._order.scratch}/.mounted", exist_ok=True)
            binds.add(path, folder, writable=True)
        for place in self._places:
            binds.add(place.path, place.folder, writable="read_only" not in place.mount)
        for path, file in self._secret_files.items():
            binds.add(path, file)
        binds.add(self._order.scratch, writable=True)
        return binds

    def _install(self, folder: str) -> None:
        order, box = self._order, f"{self._order.box}/pip"
        binds = self._binds(box)
        binds.add(folder, writable=True)
        command = ["python3", *requirements.pip_arguments(folder)]
        variables = self._variables | {"PWD": order.scratch}
        start = entry.python_entry(box, command, variables, {}, self._secrets)
        # Unnamed, as pip may quote an index's address, and a secret with it.
        with TemporaryFile() as output:
            code = Container(order, self._engine, self._image, box).run(binds, start, output)
            words = text_of(output)
        if code:
            image = f'its image "{order.provisions["image"]}"'
            cause = last_words(words)
            if not os.path.exists(f"{box}/started"):
                cause = diagnosis.not_started(image, "python3", words)
            raise FailAttempt("setup", f"cannot install its requirements: {cause}")
        files.remove(box)

    def _entry(self, binds: Binds, packages: str) -> entry.Entrypoint:
        order, attempt, box = self._order, self._order.attempt, self._order.box
        variables = self._variables | script.own_variables(attempt, order.scratch)
        first = requirements.search_paths(packages)
        if "call" not in attempt:
            start = entry.script_lines(attempt, order.private, box)
        else:
            command = calls.command(order, "python3", packages, calls.pack(order, binds))
            if "setup" not in attempt:
                return entry.python_entry(
                    box, command, variables, first, self._secrets, order.private
                )
            start = entry.call_lines(command, box)
        return entry.shell_entry(order, start, variables, first, self._secrets)

    def prepare(self) -> tuple[Binds, str]:
        """What the job is to see, and the folder of its requirements."""
        order, attempt = self._order, self._order.attempt
        python = self._image
        if os.path.isfile(python):
            python += files.stamp_of(os.stat(python))
        packages = requirements.installed(order, python, self._install)
        binds = self._binds(order.box)
        for folder in filter(None, [order.private, attempt.get("checkpoint"), attempt.get("cwd")]):
            binds.add(folder, writable=True)
        if packages:
            binds.add(packages)
        if conda := order.provisions.get("conda"):
            binds.add(conda["prefix"])
        if cwd := mounts.cwd_of(order, self._places) or order.provisions.get("cwd"):
            attempt["cwd"] = cwd
        _show_inputs(order, binds)
        return binds, packages

    def run(self) -> int:
        order, attempt, engine = self._order, self._order.attempt, self._engine
        binds, packages = self.prepare()
        start = self._entry(binds, packages)
        container = Container(order, engine, self._image, order.box)
        memory = attempt.get("memory", 0)
        if "confined" not in order.provisions:
            container.memory = 0 if "memory" in engine.enforces else memory
            if "cpu" not in engine.enforces:
                limits.pin(attempt["cpu"])
        granted = {"engine": engine.name, "image": self._image, "cpu": attempt["cpu"]}
        granted |= {name: attempt[name] for name in ("memory", "devices") if name in attempt}
        order.tell(running=True, granted=granted)
        code = container.run(binds, start)
        # Without cgroups of its own, a container's counters are the whole machine's.
        usage, was_killed = entry.read_usage(order.box) if engine.enforces else ({}, False)
        order.tell(usage=usage, apart=engine.name != "apptainer")
        if was_killed:
            raise over_memory(memory)
        if "call" in attempt:
            calls.unpack(order)
        return code


def run_contained(order: Order, secrets: dict[str, str], secret_files: dict[str, str]) -> int:
    """Returns the job's exit code."""
    return Contained(order, secrets, secret_files).run()
