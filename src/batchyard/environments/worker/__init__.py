"""The process that carries out one task: it reads that from stdin, and writes news to stdout."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable

import msgspec

from batchyard.core.errors import explained
from batchyard.runtime.base.errors import FailAttempt

from ..tasks import Build, Pull, Solve


def _pull(task: Pull) -> None:
    from batchyard.runtime import protocol
    from batchyard.runtime.containers.engines import Apptainer, examine
    from batchyard.runtime.setup.order import Order

    with tempfile.TemporaryDirectory(prefix="batchyard-") as base:
        attempt = protocol.attempt("pull", "pull", base, 0)
        attempt["provisions"] = {"image": task.image, "images": task.folder}
        order = Order(attempt, base, base, "", 0.0)
        try:
            Apptainer(examine("apptainer")).fetch(order)
        finally:
            order.undo.carry_out()


def _carry_out(task: Solve | Build | Pull, show: Callable[[str], None]) -> object:
    if isinstance(task, Pull):
        _pull(task)
        return None
    os.chdir(task.root)
    os.environ.update(task.indexes)
    from . import building, solving

    if isinstance(task, Solve):
        return solving.solve(task)
    building.build(task, show)
    return None


def main() -> None:
    task = msgspec.json.decode(sys.stdin.buffer.read(), type=Solve | Build | Pull)
    driver = os.dup(1)
    os.dup2(2, 1)

    def tell(**news: object) -> None:
        data = msgspec.json.encode(news) + b"\n"
        # A build is worth finishing when its driver has died.
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[os.write(driver, data) :]

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        tell(result=_carry_out(task, lambda text: tell(progress=text)))
    except FailAttempt as failure:
        tell(error=failure.message)
    except OSError as error:
        tell(error=explained(error))
    except KeyboardInterrupt:
        tell(error="it was cancelled")
    except Exception as error:  # noqa: BLE001 (py-rattler's errors have no base of their own)
        tell(error=str(error).strip() or repr(error))
    # py-rattler's threads may crash an interpreter that shuts down under them.
    os._exit(0)
