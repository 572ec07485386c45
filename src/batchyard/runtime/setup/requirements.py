"""Installs an attempt's `requirements` into a folder, once for all attempts that share them."""

from __future__ import annotations

import os
import sys

from ..base import files
from .order import digest_of, output_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .order import Order


def pip_arguments(order: Order, folder: str) -> list[str]:
    quiet = ["--quiet", "--no-input", "--disable-pip-version-check", "--no-warn-conflicts"]
    wanted = order.provisions["requirements"]
    return ["-m", "pip", "install", *quiet, "--target", f"{folder}/site-packages", "--", *wanted]


def installed(order: Order, python: str, install: Callable[[str], object]) -> str:
    """The folder of the packages, or "". `python` tells interpreters apart."""
    if not (wanted := order.provisions.get("requirements")):
        return ""
    indexes = sorted(item for item in order.attempt.get("env", {}).items() if "PIP_" in item[0])
    folder = f"{order.provisions['packages']}/{digest_of(repr((python, wanted, indexes)))}"

    def make() -> None:
        if not os.path.isdir(folder):
            partial = f"{folder}.{os.urandom(4).hex()}"
            order.undo.note("remove", partial)
            os.makedirs(partial)
            install(partial)
            try:
                os.rename(partial, folder)
            except OSError:
                files.remove(partial)
                os.stat(folder)

    order.once(folder, make, shared=folder)
    return f"{folder}/site-packages"


def install_here(order: Order, environment: dict[str, str]) -> str:
    """For a job with no image. The driver's own environment is left as it is."""

    def install(folder: str) -> None:
        from shutil import which

        command = [sys.executable, *pip_arguments(order, folder)]
        # An environment that uv made has no pip.
        if (uv := which("uv")) and not os.path.exists(f"{os.path.dirname(sys.executable)}/pip"):
            wanted = command[command.index("--target") :]
            command = [uv, "pip", "install", "--quiet", "--python", sys.executable, *wanted]
        output_of(command, "cannot install its requirements", env=environment)

    return installed(order, f"{sys.version} {os.uname().machine}", install)


def search_paths(packages: str) -> dict[str, str]:
    """What to put first in which variable, so that the job finds them."""
    return {"PYTHONPATH": packages, "PATH": f"{packages}/bin"} if packages else {}
