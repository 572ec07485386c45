"""The folder in which a stager meets the container of its job, which a provider has started.

Neither can see or signal the other's processes. The stager leaves `waiter`, a script for `sh` that
the other side is waiting for, and then they go by these files:

    beat, pulse      counters, by which each knows that the other lives
    here             the waiter has begun
    go               the job is to start. It holds the secrets' line, until that is read
    stdout, stderr   pipes, so that `> /dev/stderr` truncates nothing
    term, kill       signals for all of the job's processes
    gone             none is left
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time

from ..base import files
from ..process.script import quote

_BEAT = 1.0
SILENCE = 120
"""Seconds without a sign of life, after which the other side counts as dead."""

# It needs `sleep`, and uses `setsid` where that is. A count of naps stands for the time.
# The pulse is written in place, or a neighbour that fills the disk for a moment would end the job.
_WAITER = """\
shared={shared}
naps=0 stale=0 last= told= stay=${{1-}}
leave() {{
    trap 'exit 0' TERM
    while [ -n "$stay" ]; do sleep 1 & wait $! || break; done
    exit 0
}}
attend() {{
    naps=$((naps + 1))
    {{ [ $naps -lt 100 ] && sleep 0.1 2>/dev/null; }} || sleep 1
    {{ echo $naps 1<> "$shared/pulse" && read -r beat < "$shared/beat"; }} 2>/dev/null || return
    if [ "$beat" = "$last" ]; then stale=$((stale + 1)); else last=$beat stale=0; fi
    [ ! -e "$shared/kill" ] && [ $stale -lt {most_naps} ]
}}
control() {{
    trap '' TERM
    IFS= read -r secrets < "$shared/go"
    : > "$shared/go"
    printf '%s\\n' "$secrets"
    while attend; do
        [ -n "$told" ] || [ ! -e "$shared/term" ] || {{ told=yes; echo; }}
    done
}}
[ ! -e "$shared/here" ] || leave
trap : TERM
: > "$shared/here"
until [ -e "$shared/go" ]; do attend || exit 0; done
. "$shared/places"
if [ $$ = 1 ]; then set -- sh "$box/entry" -1
elif command -v setsid >/dev/null; then set -- setsid sh "$box/entry"
else set -- sh "$box/entry"; fi
control | "$@" > "$shared/stdout" 2> "$shared/stderr"
{{ : > "$shared/gone"; }} 2>/dev/null
leave
"""


def waiting_command(volume: str, array_variable: str, index_variable: str, stay: bool) -> list[str]:
    """What the job's container is started with. On a volume of its own it needs no index.

    With `stay`, it idles after the job until it is told to stop, as its provider would restart it.
    """
    index = f"${{{index_variable}:-0}}" if index_variable else "0"
    waiter = f'{quote(volume)}/"${array_variable}-{index}/meeting/waiter"'
    nap = "sleep 0.2 2>/dev/null || sleep 1 || exit"
    # A container's first process ignores TERM without a trap, and would be paid for until KILL.
    wait = f'trap exit TERM; until [ -e "$w" ]; do {nap}; done'
    return ["sh", "-c", f'w={waiter}; {wait}; exec sh "$w"' + " stay" * stay]


class SidecarFolder:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def open(self, start_wait: float) -> str:
        """Be heard from for as long as this process lives. Returns the folder."""
        self.leave("beat", "0\n")
        self.leave("start-wait", str(start_wait))
        for stream in ("stdout", "stderr"):
            os.mkfifo(f"{self.folder}/{stream}")
        self.leave("waiter", _WAITER.format(shared=quote(self.folder), most_naps=SILENCE + 100))
        threading.Thread(target=self._keep_beating, daemon=True).start()
        return self.folder

    def _keep_beating(self) -> None:
        # In place, so that a full disk does not stop it.
        with open(f"{self.folder}/beat", "r+b", buffering=0) as file:
            for count in itertools.count(1):
                with contextlib.suppress(OSError):
                    os.pwrite(file.fileno(), b"%d\n" % count, 0)
                time.sleep(_BEAT)

    def leave(self, name: str, text: str | bytes = "") -> None:
        files.write_whole(f"{self.folder}/{name}", os.fsencode(text))

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.folder}/{name}")

    def read(self, name: str) -> str:
        try:
            with open(f"{self.folder}/{name}") as file:
                return file.read()
        except FileNotFoundError:
            return ""
