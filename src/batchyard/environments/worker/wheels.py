"""Resolves and installs the `pip` part of a conda environment with uv, for any platform."""

import os
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import rattler

from batchyard.runtime.python.packages import canonical
from batchyard.runtime.setup.order import output_of
from batchyard.runtime.setup.uv import SYSTEM_CERTIFICATES, find_uv, pip_settings

from ..lock_file import Solution, Wheel
from ..requirements_file import Requirements

_TRIPLES = {
    "linux-64": "x86_64-manylinux_2_28",
    "linux-aarch64": "aarch64-manylinux_2_28",
    "osx-64": "x86_64-apple-darwin",
    "osx-arm64": "aarch64-apple-darwin",
}
_ON_PYPI = {
    "pytorch": "torch",
    "matplotlib-base": "matplotlib",
    "msgpack-python": "msgpack",
    "pytables": "tables",
    "dask-core": "dask",
    "python-graphviz": "graphviz",
}
"""Well-known packages that conda calls by another name."""


def _uv(verb: str, arguments: list[str], lock: int | None = None) -> str:
    if not (uv := find_uv()):
        raise ValueError("its pip part needs uv: pip install 'batchyard[conda]'")
    command = [uv, "pip", verb, *pip_settings(os.environ)[0], *arguments]
    locks = [] if lock is None else [lock]
    return output_of(command, "its pip part", pass_fds=locks, env=SYSTEM_CERTIFICATES | os.environ)


def _target(python: str, platform: str) -> list[str]:
    if platform not in _TRIPLES:
        raise ValueError(f"its pip part cannot be had for {platform}")
    flags = ["--python", sys.executable, "--python-version", python]
    return [*flags, "--python-platform", _TRIPLES[platform]]


def _stand_in(folder: str, name: str, version: str) -> None:
    """An empty wheel, by which the resolver sees what conda has provided."""
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(f"{folder}/{stem}-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


def resolve(
    pip: Requirements,
    records: list[rattler.RepoDataRecord],
    platform: str,
    matched: Solution | None,
    kept: dict[str, Wheel],
) -> dict[str, Wheel]:
    """What to install beside `records`. `kept` stays where it fits."""
    python = next(str(each.version) for each in records if each.name.normalized == "python")
    provided = {
        canonical(_ON_PYPI.get(each.name.normalized, each.name.normalized)): str(each.version)
        for each in records
        if any(re.match(r"python\b(?!-)", need) for need in each.depends)
        if re.fullmatch(r"\d+(\.\d+)*((a|b|rc|\.post|\.dev)\d+)*", str(each.version))
    }
    provided = {name: version for name, version in provided.items() if name not in pip.names}
    same = {n: w.version for n, w in (matched.pip if matched else {}).items() if n in pip.names}
    with tempfile.TemporaryDirectory(prefix="batchyard-") as folder:
        for name, version in provided.items():
            _stand_in(folder, name, version)
        lists = {
            "in": pip.within(os.getcwd()),
            "constraints": [*pip.constraints, *(f"{n}=={v}" for n, v in (provided | same).items())],
            "out": [f"{name}=={wheel.version}" for name, wheel in kept.items()],
        }
        for name, lines in lists.items():
            Path(f"{folder}/{name}.txt").write_text("\n".join([*lines, ""]))
        arguments = [f"{folder}/in.txt", "-c", f"{folder}/constraints.txt", "-o"]
        arguments += [f"{folder}/out.txt", "--find-links", folder, "--generate-hashes"]
        _uv("compile", [*arguments, "--no-annotate", "--no-header", *_target(python, platform)])
        lines = Path(f"{folder}/out.txt").read_text().replace("\\\n", " ").splitlines()
    return {
        canonical(found[1]): Wheel(found[2], re.findall(r"--hash=(sha256:\w+)", line))
        for line in lines
        if (found := re.match(r"([\w.-]+)==(\S+)", line)) and canonical(found[1]) not in provided
    }


def install(
    lines: list[str], solution: Solution, prefix: str, foreign: str, site: str, lock: int
) -> None:
    """`lines` are flags and direct requirements. `foreign` is a platform that cannot run here."""
    pins = [
        " ".join([f"{name}=={wheel.version}", *(f"--hash={each}" for each in wheel.hashes)])
        for name, wheel in solution.pip.items()
    ]
    place = ["--python", f"{prefix}/bin/python"]
    if foreign:
        place = [*_target(solution.versions["python"], foreign), "--target", f"{prefix}/{site}"]
        place += [f"--only-binary={name}" for name in solution.pip]
    with tempfile.NamedTemporaryFile("w", prefix="batchyard-", suffix=".txt") as file:
        file.write("\n".join([*lines, *pins, ""]))
        file.flush()
        _uv("install", ["--no-deps", "-r", file.name, *place], lock)
    for command in Path(f"{prefix}/{site}/bin").glob("*") if foreign else ():
        # Its first line names this machine's Python.
        data = command.read_bytes().replace(
            os.fsencode(sys.executable), os.fsencode(f"{prefix}/bin/python"), 1
        )
        command.write_bytes(data)
        command.replace(f"{prefix}/bin/{command.name}")
