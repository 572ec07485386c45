"""The program that a provider starts, as `python3 -c`. It fetches the runtime from the workdir.

It is sent as text, with one of the `boot_*` modules, which defines `fetch`, in front of it. Both
keep to syntax that an old Python can read, so that it gets as far as saying that it is too old.
"""

import io
import json
import os
import signal
import sys
import tempfile
import time
import zipfile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .boot_s3 import fetch


def stop(cause: str) -> None:
    print("batchyard: " + cause, file=sys.stderr)
    sys.exit(82)


def boot() -> None:
    if sys.hexversion < 0x030B0000:
        stop(
            "this image has Python " + sys.version.split()[0] + ", and staging needs 3.11 or later"
        )
    signal.signal(15, lambda *_: os._exit(143))  # A container's first process ignores TERM.
    orders = json.loads(os.environ.pop("BATCHYARD_ORDERS"))
    for pause in (1, 2, 4, 8, 15, 30, 30, 0):
        try:
            bundle = zipfile.ZipFile(io.BytesIO(fetch(orders)))
            break
        except Exception as error:  # noqa: BLE001
            if not pause or getattr(error, "code", 0) in (403, 404):
                stop("the job's identity cannot read " + orders["runtime"] + ": " + str(error))
            time.sleep(pause * (0.5 + os.urandom(1)[0] / 255))
    home = tempfile.mkdtemp(prefix="batchyard-")
    bundle.extractall(home)
    del bundle
    sys.path[:1] = [home + "/site-packages"]
    __import__("batchyard.runtime.cloud.task", fromlist=["main"]).main(orders, *sys.argv[1:])


if __name__ == "__main__":
    boot()
