"""Runs a script in a container that a provider has started beside ours, by way of a `SidecarFolder`."""

from __future__ import annotations

import json
import os
import select
import signal
import time

from ..base.errors import FailAttempt
from ..process import script
from ..process.leftovers import Leftovers
from ..process.script import quote
from ..setup import mounts
from . import entry
from .container import over_memory
from .sidecar_folder import SILENCE, SidecarFolder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..setup.order import Order

_INTERVAL = 0.05
_ASK_EVERY = 2.0
_ENTRYPOINT_PATIENCE = 90.0
"""Seconds that an entrypoint gets to come to its arguments, once its container is running."""
_PATIENCE_TO_GO = 10.0
_NEVER = float("inf")
_ENTRYPOINT = (
    'the image needs sh and sleep, and an entrypoint, if any, that ends in exec "$@", '
    "as the service cannot override it"
)


def _state_of_container() -> str:
    """What ECS says of the container named "job". Elsewhere nobody says."""
    if not (address := os.environ.get("ECS_CONTAINER_METADATA_URI_V4")):
        return ""
    from http.client import HTTPException
    from urllib.request import ProxyHandler, build_opener

    try:
        with build_opener(ProxyHandler({})).open(f"{address}/task", timeout=5) as answer:
            containers = json.load(answer)["Containers"]
        return str(next(each["KnownStatus"] for each in containers if each["Name"] == "job"))
    except (OSError, ValueError, KeyError, StopIteration, HTTPException):
        return ""


class _Sidecar:
    def __init__(self, order: Order) -> None:
        self._order, self._shared = order, SidecarFolder(order.provisions["placed"])
        self._pipes: dict[int, int] = {}
        """Each that has not ended, with the stream of ours that it goes to."""
        self._stopped_at = _NEVER

    def _await_container(self) -> None:
        shared, now = self._shared, time.monotonic()
        wait = float(shared.read("start-wait"))
        image = f'the container of its image "{self._order.provisions["image"]}"'
        deadline, asked, state = now + wait, now, ""
        cause = (
            f"{image} was not heard from in {wait:g}s; its pull may have failed. Else {_ENTRYPOINT}"
        )
        while not shared.has("here"):
            if (now := time.monotonic()) > deadline:
                # The provider may know of a better reason.
                self._order.tell(provisional=True)
                raise FailAttempt("setup", cause)
            if now > asked + _ASK_EVERY:
                asked, state = now, _state_of_container()
            if state == "STOPPED":
                deadline, cause = now, f"{image} ended without running the job; {_ENTRYPOINT}"
            elif state == "RUNNING" and deadline > now + _ENTRYPOINT_PATIENCE:
                deadline = now + _ENTRYPOINT_PATIENCE
                cause = f"{image} started, but did not run the job; {_ENTRYPOINT}"
            time.sleep(_INTERVAL)

    def _start(self, secrets: dict[str, str], secret_files: dict[str, str]) -> None:
        order, attempt = self._order, self._order.attempt
        places = mounts.attach(order, engine="")
        variables = script.surroundings(attempt, {}) | mounts.variables(places)
        del variables["CUDA_VISIBLE_DEVICES"]  # The provider shows that container its GPUs.
        if cwd := mounts.cwd_of(order, places) or order.provisions.get("cwd"):
            attempt["cwd"] = cwd
        variables |= attempt.get("env", {}) | script.own_variables(attempt, order.scratch)
        links = "".join(
            f"mkdir -p {quote(os.path.dirname(path))}; ln -sf {quote(file)} {quote(path)} || exit\n"
            for path, file in secret_files.items()
        )
        os.makedirs(f"{order.box}/home")
        lines = links + entry.script_lines(attempt, order.private, order.box)
        start = entry.shell_entry(order, lines, variables, {}, secrets)
        for ours, stream in enumerate(("stdout", "stderr"), 1):
            path = f"{self._shared.folder}/{stream}"
            self._pipes[os.open(path, os.O_RDONLY | os.O_NONBLOCK)] = ours
        self._shared.leave("places", f"box={quote(order.box)}\n")
        self._shared.leave("go", start.greeting)

    def _relay(self, wait: float) -> bool:
        readable = select.select(list(self._pipes), [], [], wait)[0]
        for pipe in readable:
            if not (data := os.read(pipe, 1 << 16)):
                del self._pipes[pipe]
            while data:
                data = data[os.write(self._pipes[pipe], data) :]
        return bool(readable)

    def _note_stop(self, number: int, frame: object) -> None:
        self._stopped_at = min(self._stopped_at, time.monotonic())
        self._shared.leave("term")

    def _attend(self) -> int | None:
        """Until the job is over. Returns its exit code, if it lived to tell one."""
        shared, box = self._shared, self._order.box
        leftovers: Leftovers | None = None
        pulse, heard_at = "", time.monotonic()
        while True:
            # The pipes stay open until the status is written, so they are looked at first.
            was_open = bool(self._pipes)
            self._relay(_INTERVAL if leftovers or time.monotonic() < heard_at + 2 else 1)
            now, code = time.monotonic(), entry.read_status(box)
            if (latest := shared.read("pulse")) != pulse:
                pulse, heard_at = latest, now
            if now > min(self._stopped_at + self._order.grace, heard_at + SILENCE):
                return code
            if code is None:
                if not was_open:
                    return None
                continue
            if self._stopped_at < _NEVER:
                if not self._pipes:
                    return code
            elif code or os.path.exists(f"{box}/alone"):
                return code
            else:
                leftovers = leftovers or Leftovers(self._order.private)
                if warning := leftovers.decide(*entry.read_leftovers(box)):
                    self._order.tell(warning=warning)
                    return code

    def _end_all(self) -> None:
        self._shared.leave("kill")
        deadline = time.monotonic() + _PATIENCE_TO_GO
        while time.monotonic() < deadline:
            if not self._relay(_INTERVAL) and (not self._pipes or self._shared.has("gone")):
                return

    def run(self, secrets: dict[str, str], secret_files: dict[str, str]) -> int:
        order = self._order
        self._await_container()
        signal.signal(signal.SIGTERM, self._note_stop)
        order.tell(contained=True)
        self._start(secrets, secret_files)
        order.tell(running=True)
        try:
            code = self._attend()
        finally:
            self._end_all()
        # On the machine itself, the counters are the whole machine's.
        usage, was_killed = (
            entry.read_usage(order.box) if order.provisions["image"] else ({}, False)
        )
        order.tell(usage=usage, apart=True, provisional=code is None)
        if was_killed:
            raise over_memory(order.attempt.get("memory", 0))
        return 128 + signal.SIGKILL if code is None else code


def run_as_sidecar(order: Order, secrets: dict[str, str], secret_files: dict[str, str]) -> int:
    """Returns the job's exit code."""
    return _Sidecar(order).run(secrets, secret_files)
