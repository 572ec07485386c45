"""The `[buckets."s3://name"]` tables of batchyard.toml, which say how a bucket is reached.

A target with a `host` is such a place too, as `ssh://TARGET`.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers.settings import FILE_NAME, Setting, read_settings
from batchyard.readers.text import listed, quoted

_PAYER_VARIABLE = "BATCHYARD_REQUESTER_PAYS"
_UNUSED = "is_unused"
"""Marks a cluster as the files have it. A target in use also knows its flags and variables."""
_COMMON = {
    "anonymous": bool,
    "checksums": bool,
    "credentials_file": str,
    "endpoint": str,
    "requester_pays": bool,
    "retries": int,
}
_SETTINGS: dict[str, dict[str, type]] = {
    "s3": _COMMON | {"profile": str, "region": str},
    "gs": _COMMON | {"project": str},
    "https": {"retries": int},
    "http": {"retries": int},
}
_KINDS = {bool: "true or false", str: "text in quotes", int: "a whole number from 0"}


def read_buckets(root: str, environ: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Settings by bucket, as in "s3://name", or for all of a kind, as in "s3://"."""
    buckets: dict[str, dict[str, Any]] = {}
    faults = []
    found = read_settings(root, environ)
    for target, table in found.targets.items():
        given = {key[0]: setting.value for key, setting in table.items()}
        # A fault in a target is reported when that is used.
        with contextlib.suppress(ValueError, TypeError):
            if given.get("host"):
                buckets[f"ssh://{target}"] = cluster_settings(given, root) | {_UNUSED: True}
    for (written, *key), setting in found.buckets.items():
        try:
            match = re.fullmatch(r"((s3|gs|https?)://[^/]*)/?", written)
            if not match or len(key) != 1:
                raise ValueError(
                    "a table is named for a whole bucket or for all of a kind, as in "
                    '[buckets."s3://name"] or [buckets."gs://"]'
                )
            name = key[0].replace("-", "_")
            buckets.setdefault(match[1], {})[name] = _checked(match[2], name, setting, root)
        except ValueError as error:
            faults.append(f"{setting.origin}: bucket {quoted(written)}: {error}")
    if payer := environ.get(_PAYER_VARIABLE):
        project, *names = payer.split(",")
        for name in names or [""]:
            buckets.setdefault(f"gs://{name}", {}).update(requester_pays=True, project=project)
    if faults:
        raise InvalidInput(*dict.fromkeys(faults))
    return buckets


def cluster_settings(target: Mapping[str, Any], root: str) -> dict[str, Any]:
    """The settings of the file system `ssh://TARGET`, from those of the target."""
    host, arguments = str(target["host"]), target.get("ssh", ())
    return {
        "host": host,
        "endpoint": host,
        "ssh": shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments)),
        "python": str(target.get("python") or "python3"),
        "workdir": os.path.normpath("/" + str(target.get("workdir", "")).lstrip("/")),
        "folder": root,
    }


def with_defaults(
    written: Mapping[str, Mapping[str, Any]], defaults: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """`defaults` are a target's, such as its profile."""
    written = {n: each for n, each in written.items() if not (_UNUSED in each and n in defaults)}
    return {
        name: {**defaults.get(name, {}), **written.get(name, {})} for name in {*written, *defaults}
    }


def _checked(scheme: str, name: str, setting: Setting, root: str) -> object:
    known, value = _SETTINGS[scheme], setting.value
    if name not in known:
        hint = nearest(name, known) or f"; there are {listed(sorted(known))}"
        raise ValueError(f"there is no setting {quoted(name)}{hint}")
    if type(value) is not known[name] or value == "" or (type(value) is int and value < 0):
        raise ValueError(f"{name} must be {_KINDS[known[name]]}")
    if name == "endpoint" and not setting.value.startswith(("https://", "http://")):
        raise ValueError("endpoint must begin with https:// or http://")
    if name == "credentials_file":
        file = setting.origin.rpartition(FILE_NAME)[0]
        value = os.path.join(root, file, os.path.expanduser(setting.value))
        if not os.path.isfile(value):
            raise ValueError(f"credentials_file {quoted(value, 200)} does not exist")
    return value
