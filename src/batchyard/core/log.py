"""The log behind `--verbose`. It goes through `logging`, which a run without it never imports."""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import Logger, LogRecord

VARIABLE = "BATCHYARD_VERBOSE"
_ROOT = "batchyard"


def turn_on() -> None:
    """Write the log to standard error."""
    import logging

    from .text import printable

    class ToStderr(logging.Handler):
        def emit(self, record: "LogRecord") -> None:
            # Names and a provider's words are text, and must not drive the terminal.
            print(printable(self.format(record)), file=sys.stderr, flush=True)

    root = logging.getLogger(_ROOT)
    if not any(handler.name == VARIABLE for handler in root.handlers):
        handler = ToStderr()
        handler.name = VARIABLE
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
        root.addHandler(handler)
        root.setLevel(logging.DEBUG)
        root.propagate = False


def logger(name: str) -> "Logger | None":
    """The logger `batchyard.NAME`, or None while its debug messages would go nowhere."""
    if os.environ.get(VARIABLE, "").lower() not in ("", "0", "false", "no", "off"):
        turn_on()
    if not (logging := sys.modules.get("logging")):
        return None
    found: Logger = logging.getLogger(f"{_ROOT}.{name}")
    return found if found.isEnabledFor(logging.DEBUG) else None


def unexpected(event: str) -> None:
    """Report a fault of batchyard's own that the run can get over, with the log on or off."""
    import logging

    logging.getLogger(f"{_ROOT}.machine").warning("batchyard: unexpected event: %s", event)
