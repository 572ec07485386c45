"""Where each channel is, and how to reach it, by the user's settings for conda and for pixi."""

import os
from pathlib import Path
from typing import Any

import rattler
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from batchyard.readers.text import MIB, decode, read_bytes

from ..recipes import Recipe, channel_name, split_channel

DEFAULTS = ("conda-forge", "bioconda")
_FILES = (
    *("/etc/conda/.condarc", "/etc/conda/condarc", "$CONDA_ROOT/.condarc"),
    *("$XDG_CONFIG_HOME/conda/.condarc", "$XDG_CONFIG_HOME/conda/condarc"),
    *("~/.config/conda/.condarc", "~/.config/conda/condarc", "~/.conda/.condarc"),
    *("~/.conda/condarc", "~/.condarc", "~/.mambarc", "$CONDA_PREFIX/.condarc", "$CONDARC"),
)
"""Later ones win."""
_KINDS = {
    **dict.fromkeys(("channels", "default_channels"), list),
    **dict.fromkeys(("custom_channels", "custom_multichannels"), dict),
    **dict.fromkeys(("mirrored_channels", "proxy_servers"), dict),
    "channel_alias": str,
}


def _condarc() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for path in (os.path.expanduser(os.path.expandvars(name)) for name in _FILES):
        if not os.path.isfile(path):
            continue
        try:
            text = os.path.expandvars(decode(read_bytes(path, path, MIB), path))
            found = YAML(typ="safe").load(text) or {}
        except YAMLError as error:
            line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
            raise ValueError(f"{path}, line {line}: not valid YAML") from None
        if not isinstance(found, dict):
            raise ValueError(f"{path}: not conda's settings, which are lines such as NAME: VALUE")
        for name, value in found.items():
            if value is not None and not isinstance(value, kind := _KINDS.get(name, object)):
                raise ValueError(f"{path}: {name} must be a {kind.__name__}")
            if isinstance(value, dict) and isinstance(settings.get(name), dict):
                settings[name] |= value
            elif value is not None:
                settings[name] = value + settings.get(name, []) if name == "channels" else value
    for name in ("channels", "channel_alias", "ssl_verify", "channel_priority"):
        if given := os.environ.get(f"CONDA_{name.upper()}"):
            settings[name] = given.split(",") if name == "channels" else given
    return settings


class Channels:
    """Make it before any request: it sets the variables for proxies and certificates."""

    def __init__(self, recipe: Recipe) -> None:
        self._rc = rc = _condarc()
        config = rattler.Config.load_from_default_locations("pixi")
        for scheme, proxy in rc.get("proxy_servers", {}).items():
            if scheme in ("http", "https") and proxy:
                os.environ[f"{scheme}_proxy"] = os.environ[f"{scheme.upper()}_PROXY"] = proxy
        verify = str(rc.get("ssl_verify", True))
        if verify.lower() in ("false", "no", "off", "0"):
            config = config.merge(rattler.Config.from_toml("tls-no-verify = true"))
        elif verify.lower() not in ("true", "yes", "on", "1", "truststore"):
            name = "SSL_CERT_DIR" if os.path.isdir(verify) else "SSL_CERT_FILE"
            os.environ[name] = os.path.expanduser(verify)
        elif bundle := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
            os.environ.setdefault("SSL_CERT_FILE", bundle)
        self.client = rattler.Client.from_config(config)
        self.gateway = rattler.Gateway.from_config(config, client=self.client)
        priority = str(rc.get("channel_priority", "flexible")).capitalize()
        self.priority = rattler.ChannelPriority.__members__.get(
            priority, rattler.ChannelPriority.Flexible
        )
        self._usual = rattler.Channel("x").base_url.removesuffix("x/")
        self._urls: dict[str, str] = {}
        users = [*rc.get("channels", ()), *(config.default_channels or ())]
        own = self._added(recipe.channels)
        chosen = own if own and recipe.only_its_channels else own + self._added(users)
        named = self._added([split_channel(spec)[0] for _, spec in recipe.specs], must=True)
        self.first = list(dict.fromkeys((chosen or [DEFAULTS[0]]) + named))
        self.spare = [] if chosen or DEFAULTS[1] in named else [DEFAULTS[1]]
        """To be asked only for what those lack."""

    def _added(self, written: list[str], must: bool = False) -> list[str]:
        groups = {"defaults": self._rc.get("default_channels", []), "nodefaults": []}
        groups |= self._rc.get("custom_multichannels", {})
        found = [each for name in filter(None, written) for each in groups.get(name, [name])]
        if must and "defaults" in written and not groups["defaults"]:
            raise ValueError('the channel "defaults" needs default_channels in your .condarc')
        return [self.add(str(channel)) for channel in found]

    def add(self, channel: str) -> str:
        """Takes a name, a path or a URL, and returns the name."""
        channel = channel.removeprefix(self._usual)
        name = channel_name(channel)
        if channel.startswith(("/", ".", "~")):
            url = Path(channel).expanduser().resolve().as_uri()
        elif "://" in channel:
            url = channel.rstrip("/")
        elif channel.strip("/") != name:
            url = self._by_settings(channel.strip("/"))
        else:
            return name
        if self._urls.setdefault(name, url) != url:
            raise ValueError(f'two channels are called "{name}", and the lock has only the name')
        return name

    def _by_settings(self, name: str) -> str:
        if mirrors := self._rc.get("mirrored_channels", {}).get(name):
            return str(mirrors[0]).rstrip("/")
        base = self._rc.get("custom_channels", {}).get(name.partition("/")[0])
        base = base or self._rc.get("channel_alias") or self._usual
        return f"{Path(base).as_uri() if base.startswith('/') else base.rstrip('/')}/{name}"

    def url(self, name: str) -> str:
        return self._urls.get(name) or self._by_settings(name)
