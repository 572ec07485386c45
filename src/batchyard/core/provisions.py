"""Reads the options that a supervisor provides: software, `mounts` and `secrets`."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from batchyard.runtime.protocol import scheme_of

from .text import checked, is_variable

SECRET_KINDS = ("env", "file", "aws", "gcp", "k8s")
MOUNT_KINDS = ("folder", "gs", "s3", "nfs", "pvc")
_MOUNT_FORMS = "write SOURCE:/path, SOURCE:/path:ro or NAME=SOURCE"
_MOST_MOUNTS = 100


class Mount(NamedTuple):
    source: str
    name: str = ""
    path: str = ""
    read_only: bool = False

    @property
    def kind(self) -> str:
        """One of `MOUNT_KINDS`."""
        return scheme_of(self.source) or "folder"


def is_image_path(text: str) -> bool:
    return text.startswith(("/", ".", "~")) or text.endswith(".sif")


def parse_image(text: str) -> str:
    """An image's name or path. An empty one overrides the batch's or the target's image."""
    if not text:
        return text
    is_path = is_image_path(text)
    if not text.isprintable() or not (is_path or re.fullmatch(r"\w[\w.:/@+\[\]-]*", text)):
        raise ValueError(f'{text!r:.80} is no image\'s name; write it like "ubuntu:24.04"')
    return text


def is_requirements_file(text: str) -> bool:
    return text.lower().endswith((".txt", ".in")) and "://" not in text


def parse_requirements(texts: Iterable[str]) -> tuple[str, ...]:
    wanted = sorted({text.strip() for text in texts})
    for text in wanted:
        if text.startswith("-"):
            raise ValueError(
                f"{text!r:.80} is a flag; list packages, and set pip's options in env, "
                "such as PIP_INDEX_URL"
            )
        if not (text.isprintable() and re.match(r"[\w./~]", text)):
            raise ValueError(f'{text!r:.80} is not a package; write it like "numpy==2.1"')
    return tuple(wanted)


def environment_file(text: str) -> tuple[str, str] | None:
    """The path, and the name of an environment in it, if `text` is not a package's spec.

    >>> environment_file("pixi.toml#test"), environment_file("ruamel.yaml")
    (('pixi.toml', 'test'), None)
    """
    found = re.fullmatch(r"(.*\.(?:toml|lock))(?:#([^#/]*))?|(.*\.ya?ml)", text, re.IGNORECASE)
    if not found or text.rpartition("::")[2] in ("ruamel.yaml", "ruamel_yaml"):
        return None
    return found[1] or found[3], found[2] or ""


def parse_conda(texts: Iterable[str]) -> tuple[str, ...]:
    """An empty one takes a job out of the environment that its batch or its target gives."""
    wanted = sorted({text.strip() for text in texts} - {""})
    for text in wanted:
        if environment_file(text):
            if len(wanted) > 1:
                raise ValueError(f"{text!r:.80} is a file; give one file, or else a list of specs")
        elif not (text.isprintable() and re.fullmatch(r"(.+::)?\w[^/#]*(?<!\.txt)", text)):
            raise ValueError(
                f'{text!r:.80} is neither a spec, such as "bwa=0.7.18", '
                "nor an environment.yml, a pixi.toml or a pixi.lock"
            )
    return tuple(wanted)


def parse_mount(text: str) -> Mount:
    """
    >>> parse_mount("gs://genomes/hg38:/ref:ro")
    Mount(source='gs://genomes/hg38', name='', path='/ref', read_only=True)
    >>> parse_mount("DATA=~/data")
    Mount(source='~/data', name='DATA', path='', read_only=False)
    """
    name, equals, rest = text.partition("=")
    if not (equals and is_variable(name)):
        name, rest = "", text
    read_only = rest.endswith(":ro")
    rest = rest[:-3] if rest.endswith((":ro", ":rw")) else rest
    match = re.fullmatch(r"(?s)(.*):(/(?!/).*)", rest)
    source, path = (match[1], os.path.normpath(match[2])) if match else (rest, "")
    if not source or not (name or path):
        raise ValueError(f'"{text}" does not say what goes where; {_MOUNT_FORMS}')
    if re.search(r":(ro|rw|z|Z|cached|delegated)(,\w+)*\Z", path):
        raise ValueError(f'"{text}" ends in options that only Docker knows; {_MOUNT_FORMS}')
    if path == "/":
        raise ValueError(f'"{text}" would hide the whole image; choose a path such as /data')
    mount = Mount(source.removeprefix("file://").rstrip("/") or "/", name, path, read_only)
    if mount.kind not in MOUNT_KINDS:
        raise ValueError(
            f'"{source}" is neither a folder nor a gs://, s3://, nfs:// or pvc:// address'
        )
    if mount.kind != "folder" and not re.match(r"\w+://\w[\w.-]*(/|\Z)", mount.source):
        what = {"nfs": "server", "pvc": "claim"}.get(mount.kind, "bucket")
        raise ValueError(f'"{source}" names no {what}')
    if mount.kind == "folder" and re.match(r"[\w.-]+:/", source):
        raise ValueError(f'write an NFS export as "nfs://{source.replace(":", "", 1)}"')
    return mount


def parse_mounts(texts: Iterable[str]) -> tuple[Mount, ...]:
    mounts = sorted(set(map(parse_mount, texts)))
    if len(mounts) > _MOST_MOUNTS:
        raise ValueError(f"a job can have {_MOST_MOUNTS}; mount a folder that holds them")
    taken = [word for mount in mounts for word in (mount.name, mount.path) if word]
    if twice := [word for word in taken if taken.count(word) > 1]:
        raise ValueError(f'two of them are at "{twice[0]}"')
    return tuple(mounts)


def is_secret_file(name: str) -> bool:
    return not is_variable(name)


def parse_secrets(value: object) -> tuple[tuple[str, str], ...]:
    """Names with their references. No error quotes a reference: it may be the secret itself."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ValueError('must be a dict of names and references, such as {"TOKEN": "env:TOKEN"}')
    for name, reference in value.items():
        if is_secret_file(checked(name)):
            if not ("/" in name or "." in name) or name.startswith("~"):
                raise ValueError(f'"{name}" is neither a variable\'s name nor a path')
            if name.endswith(("/", ".")) or ".." in name.split("/"):
                raise ValueError(f'"{name}" must be the plain path of a file')
        kind, _, source = reference.partition(":") if isinstance(reference, str) else ("", "", "")
        if kind not in SECRET_KINDS or not source or not source.isprintable():
            raise ValueError(
                f'"{name}" must say where the secret is, and never hold it: '
                "env:VARIABLE, file:PATH, aws:NAME, gcp:NAME or k8s:NAME/KEY"
            )
        if kind == "env" and not is_variable(source):
            raise ValueError(f'"{name}": what follows "env:" must be a variable\'s name, with no $')
    return tuple(sorted(value.items()))
