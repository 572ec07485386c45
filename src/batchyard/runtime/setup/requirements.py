"""Installs an attempt's `requirements` into a folder, once for all attempts that share them."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from ..base import files
from ..base.errors import FailAttempt
from ..python.packages import installed as distributions
from .order import digest_of, output_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from .order import Order

THIS_PYTHON = f"{sys.version} {os.uname().machine}"


def pip_arguments(folder: str) -> list[str]:
    quiet = ["--quiet", "--no-input", "--disable-pip-version-check", "--no-warn-conflicts"]
    return ["-m", "pip", "install", *quiet, *_arguments(folder)]


def _arguments(folder: str) -> list[str]:
    lists = ["-r", f"{folder}/requirements.txt", "-c", f"{folder}/constraints.txt"]
    return ["--target", f"{folder}/site-packages", *lists]


def indexes_in(variables: Mapping[str, str]) -> list[tuple[str, str]]:
    """Those of a job's `env` that tell an installer where to look."""
    return sorted(item for item in variables.items() if "PIP_" in item[0] or item[0][:3] == "UV_")


def folder_of(packages: str, python: str, wanted: Sequence[str], env: Mapping[str, str]) -> str:
    """Where `wanted` is installed when no lock says otherwise. `python` tells interpreters apart."""
    return f"{packages}/{digest_of(repr((python, list(wanted), indexes_in(env))))}"


def versions_in(folder: str) -> dict[str, str]:
    return dict(sorted(distributions([f"{folder}/site-packages"]).items()))


def installed(order: Order, python: str, install: Callable[[str], object]) -> str:
    """The folder of the packages, or "". `install` is given a folder with the two lists in it."""
    provisions = order.provisions
    if not (wanted := provisions.get("requirements")):
        return ""
    locked = provisions.get("locked")
    constraints = provisions.get("constraints", [])

    def place(*more: object) -> str:
        words = [*wanted, *map(repr, more)]
        return folder_of(provisions["packages"], python, words, order.attempt.get("env", {}))

    folder = place(constraints) if constraints else place()
    if locked is not None:
        constraints = [*constraints, *(f"{name}=={version}" for name, version in locked.items())]
        if not os.path.isdir(folder) or versions_in(folder) != locked:
            folder = place(locked)

    def make() -> None:
        if not os.path.isdir(folder):
            partial = f"{folder}.{os.urandom(4).hex()}"
            order.undo.note("remove", partial)
            lists = {"requirements.txt": wanted, "constraints.txt": constraints}
            for name, lines in lists.items():
                files.write_whole(f"{partial}/{name}", "\n".join([*lines, ""]).encode())
            install(partial)
            for name in lists:
                os.unlink(f"{partial}/{name}")
            if locked is not None and (extra := versions_in(partial).keys() - locked.keys()):
                raise FailAttempt(
                    "setup",
                    f"its requirements need {', '.join(sorted(extra))}, which batchyard.lock "
                    "lacks; run `batchyard lock --update`",
                )
            try:
                os.rename(partial, folder)
            except OSError:
                files.remove(partial)
                os.stat(folder)

    order.once(folder, make, shared=folder)
    order.tell(installed=(versions := versions_in(folder)))
    if folder not in (place(), place(versions)):
        with suppress(FileExistsError):  # It is there for when these versions are locked.
            os.symlink(os.path.basename(folder), place(versions))
    return f"{folder}/site-packages"


def install_here(order: Order, environment: dict[str, str]) -> str:
    """For a job with no image. The driver's own environment is left as it is."""

    def install(folder: str) -> None:
        from .uv import SYSTEM_CERTIFICATES, find_uv, pip_settings

        failing = "cannot install its requirements"
        flags, are_all = pip_settings(environment)
        # An environment that uv made has no pip.
        has_pip = os.path.exists(f"{os.path.dirname(sys.executable)}/pip")
        if (uv := find_uv()) and (are_all or not has_pip):
            command = [uv, "pip", "install", *flags, "--python", sys.executable]
            command += _arguments(folder)
            try:
                output_of(command, failing, env=SYSTEM_CERTIFICATES | environment)
                return
            except FailAttempt:  # pip takes some old packages that uv refuses.
                if not has_pip:
                    raise
            files.remove(f"{folder}/site-packages")
        output_of([sys.executable, *pip_arguments(folder)], failing, env=environment)

    return installed(order, THIS_PYTHON, install)


def search_paths(packages: str) -> dict[str, str]:
    """What to put first in which variable, so that the job finds them."""
    return {"PYTHONPATH": packages, "PATH": f"{packages}/bin"} if packages else {}
