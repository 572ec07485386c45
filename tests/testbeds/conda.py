"""Small conda channels in a folder, behind a web server on loopback that notes what is asked.

    def test_x(channels):
        channels.add("tool", "1.0")                     # a script that prints "tool 1.0"
        channels.add("rare", "2", channel="bioconda")

The user's settings send every channel there, and environments are built under the test's folder.
"""

import hashlib
import io
import json
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from batchyard.runtime.setup.conda import this_platform

PLACEHOLDER = "/opt/" + "placehold_" * 25
"""In a package's file, it becomes the environment's path."""
HERE = this_platform()
OTHER = "linux-aarch64" if HERE != "linux-aarch64" else "linux-64"


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.asked.append(self.path)

    def send_head(self):
        del self.headers["If-Modified-Since"]  # A test changes a channel twice in a second.
        return super().send_head()

    def translate_path(self, path):
        """It is a proxy for the host "proxied.invalid" too."""
        return super().translate_path(path.removeprefix("http://proxied.invalid"))


class Channels:
    def __init__(self, folder):
        self.folder, self.condarc = folder / "channels", folder / "condarc"
        self.envs = folder / "cache/batchyard/envs"
        self.folder.mkdir()
        self._server = ThreadingHTTPServer(
            ("127.0.0.1", 0), partial(_Handler, directory=self.folder)
        )
        self.asked = self._server.asked = []
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.configure()
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def configure(self, **settings):
        self.condarc.write_text(json.dumps({"channel_alias": self.url} | settings))

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def built(self):
        return sorted(path for path in self.envs.glob("?" * 16) if path.is_dir())

    def downloads(self):
        return [path for path in self.asked if path.endswith(".tar.bz2")]

    def add(self, name, version, channel="conda-forge", subdirs=(HERE,), depends=(), files=None):
        """Returns the path of the package for the last of `subdirs`."""
        files = {f"bin/{name}": f"#!/bin/sh\necho {name} {version}\n"} | (files or {})
        for subdir in subdirs:
            index = {"name": name, "version": version, "build": "0", "build_number": 0}
            index |= {"subdir": subdir, "depends": list(depends)}
            path = self.folder / channel / subdir / f"{name}-{version}-0.tar.bz2"
            for each in (subdir, "noarch"):
                (listing := self.folder / channel / each / "repodata.json").parent.mkdir(
                    parents=True, exist_ok=True
                )
                if not listing.exists():
                    listing.write_text(json.dumps({"info": {"subdir": each}, "packages": {}}))
            path.write_bytes(data := _package(index, files))
            repodata = json.loads((listing := path.with_name("repodata.json")).read_text())
            repodata["packages"][path.name] = index | {"sha256": hashlib.sha256(data).hexdigest()}
            listing.write_text(json.dumps(repodata))
        return path


def _package(index, files):
    paths = []
    for name, text in files.items():
        paths.append({"_path": name, "path_type": "hardlink"})
        if PLACEHOLDER in text:
            mode = "binary" if "\0" in text else "text"
            paths[-1] |= {"prefix_placeholder": PLACEHOLDER, "file_mode": mode}
    info = {"info/index.json": index, "info/paths.json": {"paths": paths, "paths_version": 1}}
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:bz2") as tar:
        for name, text in (files | {n: json.dumps(value) for n, value in info.items()}).items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text.encode()), 0o755
            tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def write_wheel(folder, version, name="greeter", requires=()):
    """A Python package with a `VERSION`, and a command "greet" if it is the greeter."""
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version}\ndef main(): print('hello', VERSION)")
        wheel.writestr(f"{info}/METADATA", "\nRequires-Dist: ".join([metadata, *requires]))
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        if name == "greeter":
            wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\ngreet = greeter:main")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def channels(project, tmp_path, monkeypatch):
    bed = Channels(tmp_path)
    monkeypatch.setenv("CONDARC", str(bed.condarc))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("CONDA_CHANNELS", "CONDA_CHANNEL_ALIAS", "CONDA_PREFIX", "CONDA_ROOT"):
        monkeypatch.delenv(name, raising=False)
    yield bed
    bed.close()


@pytest.fixture
def conda_forge(channels, tmp_path_factory, monkeypatch):
    """The real one, and no other channel. Its tests share their downloads."""
    channels.condarc.write_text("channels: [conda-forge]")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "conda-forge"))
