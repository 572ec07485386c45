"""Hands a Python call over in files, as no socket of ours reaches into a container."""

from __future__ import annotations

import json
import os

from ..base import files
from ..process import script
from ..setup.order import read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..setup.order import Order
    from .binds import Binds

_HERE = os.path.dirname(os.path.abspath(__file__))


def place_program(box: str) -> str:
    """Put `inside.py` where the job can see it, and return its path."""
    with open(f"{_HERE}/inside.py", "rb") as file:
        files.write_whole(f"{box}/inside.py", file.read())
    return f"{box}/inside.py"


def command(
    order: Order, python: str, packages: str, library: str = "", debug: bool = False
) -> list[str]:
    """The command that makes the call. In an image, `library` holds the code that it needs."""
    attempt, box = order.attempt, order.box
    home = library or script.package_home()
    if conda := order.provisions.get("conda"):
        python, home = f"{conda['prefix']}/bin/python", conda.get("library", home)
    request = {
        "call": attempt["call"] | ({"blobs": f"{box}/blobs"} if library else {}),
        "new_blobs": f"{box}/returned" if library else attempt["call"]["blobs"],
        "paths": script.file_values(attempt, order.private),
        "packages": packages,
        "debug": debug,
        "image": order.provisions.get("image"),
        "home": home,
        "runtime": "batchyard.runtime.python",
    }
    files.write_whole(f"{box}/request", json.dumps(request).encode())
    words = [python, place_program(box), "call", box]
    return script.after_setup(attempt["setup"], box, words) if "setup" in attempt else words


def pack(order: Order, binds: Binds) -> str:
    """Show a container our runtime, cloudpickle and this call's blobs. Returns the library."""
    import shutil

    # Code in a folder of this name is not taken for the user's own.
    library = f"{order.base}/library/site-packages"

    def copy() -> None:
        runtime = os.path.dirname(_HERE)
        inner = os.path.relpath(runtime, script.package_home())
        shutil.copytree(runtime, f"{library}/{inner}", dirs_exist_ok=True)
        if parent := os.path.dirname(inner):
            shutil.copyfile(f"{_HERE}/stand_in.py", f"{library}/{parent}/__init__.py")
        cloudpickle = order.provisions["cloudpickle"]
        shutil.copytree(cloudpickle, f"{library}/cloudpickle", dirs_exist_ok=True)

    order.once("library", copy)
    binds.add(library)
    call = order.attempt["call"]
    for key in files.blobs_read(order.attempt):
        link_or_copy(
            files.blob_path(call["blobs"], key), files.blob_path(f"{order.box}/blobs", key)
        )
    binds.add(f"{order.box}/blobs")
    return library


def link_or_copy(source: str, copy: str) -> None:
    os.makedirs(os.path.dirname(copy), exist_ok=True)
    try:
        os.link(os.path.realpath(source), copy)
    except OSError:
        from shutil import copy2

        copy2(source, copy)


def unpack(order: Order) -> None:
    """Make the reply of a call in a container true of this machine."""
    import shutil

    if not (reply := read_json(f"{order.box}/reply")):
        return
    if (result := reply.get("result")) and "data" not in result:
        blob = files.blob_path(order.attempt["call"]["blobs"], result["digest"])
        os.makedirs(os.path.dirname(blob), exist_ok=True)
        partial = f"{blob}.{os.urandom(4).hex()}"
        shutil.move(files.blob_path(f"{order.box}/returned", result["digest"]), partial)
        os.replace(partial, blob)
    if reply.get("message", "").startswith("raised ModuleNotFoundError"):
        reply["message"] += " in its image; add the package to requirements"
    # The image's own modules count by the image, and the driver could never find them again.
    project = order.attempt["call"]["root"] + "/"
    reply["strays"] = {
        path: digest
        for path, digest in reply.get("strays", {}).items()
        if path.startswith(project) and os.path.isfile(path) and not path.startswith(order.slot)
    }
    files.write_whole(f"{order.box}/reply", json.dumps(reply).encode())
