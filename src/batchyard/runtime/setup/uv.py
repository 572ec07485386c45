"""Finds uv, and gives it pip's settings, which it would not read by itself."""

from __future__ import annotations

import configparser
import os
import sys
from collections.abc import Mapping
from shutil import which

_LISTS = ("index-url", "extra-index-url", "find-links", "trusted-host")
_HARMLESS = frozenset(
    {"timeout", "default-timeout", "retries", "disable-pip-version-check", "config-file"}
    | {"no-cache-dir", "cache-dir", "root-user-action", "progress-bar"}
)
"""Settings that have no bearing on what is installed."""
SYSTEM_CERTIFICATES = {"UV_SYSTEM_CERTS": "1", "UV_NATIVE_TLS": "1"}
"""pip trusts them, so uv must. No flag says so to every uv; the second name is for uv before 0.11."""


def find_uv() -> str | None:
    return which("uv", path=os.path.dirname(sys.executable)) or which("uv")


def _configured(environment: Mapping[str, str]) -> dict[str, str]:
    home = environment.get("HOME") or os.path.expanduser("~")
    user = environment.get("XDG_CONFIG_HOME") or f"{home}/.config"
    folders = ["/etc/xdg/pip", "/etc", f"{home}/.pip", f"{user}/pip"]
    folders += [f"{home}/Library/Application Support/pip", sys.prefix]
    named = environment.get("PIP_CONFIG_FILE", "")
    parser = configparser.RawConfigParser(strict=False)
    try:
        if named != os.devnull:
            parser.read([*(f"{folder}/pip.conf" for folder in folders), named])
    except configparser.Error as error:
        raise ValueError(f"cannot read pip's settings: {error}") from None
    pairs = [p for name in ("global", "install") if name in parser for p in parser.items(name)]
    pairs += [(name[4:], text) for name, text in environment.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): text for name, text in pairs if text}


def pip_settings(environment: Mapping[str, str]) -> tuple[list[str], bool]:
    """Flags for `uv pip`, and whether they say all that pip was told."""
    settings = _configured(environment)
    # As with pip: the best version in any index, and files of its own.
    flags = ["--quiet", "--index-strategy=unsafe-best-match", "--link-mode=copy"]
    for name in _LISTS:
        values = settings.pop(name, "").split()
        # pip passes over a folder that is not there.
        folders = [value for value in values if value.removeprefix("file://").startswith("/")]
        absent = [value for value in folders if not os.path.exists(value.removeprefix("file://"))]
        flags += [f"--{name}={value}" for value in values if value not in absent]
    if settings.pop("no-index", "").lower() in ("1", "true", "yes", "on"):
        flags.append("--no-index")
    if settings.get("cert") == environment.get("SSL_CERT_FILE"):
        settings.pop("cert", "")
    return flags, settings.keys() <= _HARMLESS
