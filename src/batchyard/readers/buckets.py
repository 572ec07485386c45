"""The `[buckets."s3://name"]` tables of batchyard.toml, which say how a bucket is reached."""

import os
import re
from collections.abc import Mapping
from typing import Any

from batchyard.core.errors import InvalidInput, nearest
from batchyard.readers.settings import FILE_NAME, Setting, read_settings
from batchyard.readers.text import listed, quoted

_PAYER_VARIABLE = "BATCHYARD_REQUESTER_PAYS"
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
    for (written, *key), setting in read_settings(root, environ).buckets.items():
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


def with_defaults(
    written: Mapping[str, Mapping[str, Any]], defaults: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """`defaults` are a target's, such as its profile."""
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
