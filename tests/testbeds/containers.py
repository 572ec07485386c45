"""Real podman, Docker's client and Apptainer with private stores, and a registry on loopback.

    with Containers() as bed:
        os.environ.update(bed.env)
        Batch("b", image=bed.image("busybox"), settings={"engine": "podman"})

The images are made from this machine's own files: "busybox" has only that, "bash" adds bash,
"python" has Debian's Python and no shell, and "full" has all of them and pip. Docker's client
talks to podman's service.

Each has an entrypoint and a user that must have no effect. With `stock=True`, for a fake cloud,
they are like the official ones instead: root, no entrypoint, and "python" has shells and ssl. The
tags in `_ODD_TAGS` then make exceptions.
"""

import contextlib
import ensurepip
import gzip
import hashlib
import io
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import zipfile
from collections import Counter
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support import wait_for

ENGINES = ["podman", "docker", "apptainer"]
_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/opt/apptainer/bin"])
_LAYERS = {
    "busybox": ["base", "busybox"],
    "bash": ["base", "busybox", "bash"],
    "python": ["base", "python"],
    "full": ["base", "busybox", "bash", "python", "pip"],
}
_STOCK_PYTHON = ["base", "busybox", "bash", "python", "ssl"]
_ODD_TAGS = {
    "user": {"User": "4242"},
    "wrapped": {"Entrypoint": ["sh", "-c", 'export WRAPPED=yes; exec "$@"', "entrypoint"]},
    "tool": {"Entrypoint": ["sh", "-c", "echo usage: tool COMMAND >&2; exit 2", "tool"]},
    "pause": {"Entrypoint": ["sleep", "2147483647"]},
    "deaf": {"Entrypoint": ["sh", "-c", "exec sleep 600", "server"]},
}
_MIRRORED = ["docker.io/library", "public.ecr.aws/docker/library", "mirror.gcr.io/library"]
_OCI = "application/vnd.oci.image."
_UNUSED = re.compile(
    r"/(tests?|idlelib|tkinter|lib2to3|distutils|pydoc_data|config-3.*|site-packages"
    r"|(_test|_codecs_|_dbm|_sqlite|_curses|_ssl|_hashlib|nis|readline)[^/]*\.so)$"
)


def _python():
    """The real path of a Python of this version, and of its library. Debian's is the smallest."""
    name = "python{}.{}".format(*sys.version_info)
    prefix = "/usr" if os.path.exists(f"/usr/bin/{name}") else sys.base_prefix
    return f"{prefix}/bin/{name}", f"{prefix}/lib/{name}"


def _add_program(tar, *programs):
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for path in sorted({programs[0], *re.findall(r"(/\S+) \(0x", listing)}):
        tar.add(path)


def _add_entry(tar, name, kind, mode=0o755, data=b"", link=""):
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.size, entry.linkname = kind, mode, len(data), link
    tar.addfile(entry, io.BytesIO(data))


@cache
def _layer(name):
    """Its compressed bytes, and the digest of the plain ones."""
    plain = io.BytesIO()
    program, library = _python()
    with tarfile.open(fileobj=plain, mode="w", dereference=True) as tar:
        if name == "base":
            for folder in ("bin", "etc", "usr/bin", "app"):
                _add_entry(tar, folder, tarfile.DIRTYPE)
            _add_entry(tar, "tmp", tarfile.DIRTYPE, 0o1777)
        elif name == "busybox":
            tar.add(shutil.which("busybox"), "bin/busybox")
            for applet in set(subprocess.getoutput("busybox --list").split()) - {"busybox"}:
                _add_entry(tar, f"bin/{applet}", tarfile.SYMTYPE, link="busybox")
        elif name == "bash":
            _add_program(tar, "/bin/bash")
            # The rest of glibc, which programs built for older systems ask for.
            for part in ("pthread", "dl", "rt", "util", "m"):
                for path in Path("/lib").glob(f"*-linux-gnu/lib{part}.so.?"):
                    tar.add(path)
        elif name == "python":
            modules = map(str, Path(library).glob("lib-dynload/*.so"))
            _add_program(tar, program, *(path for path in modules if not _UNUSED.search(path)))
            _add_entry(tar, "usr/bin/python3", tarfile.SYMTYPE, link=program)
            tar.add(library, filter=lambda entry: None if _UNUSED.search(entry.name) else entry)
        elif name == "ssl":
            # The first needs all the libraries that the second does.
            for path in Path(library).glob("lib-dynload/_ssl.*.so"):
                _add_program(tar, str(path))
            for path in Path(library).glob("lib-dynload/_hashlib.*.so"):
                tar.add(path)
        else:
            (wheel,) = Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")
            with zipfile.ZipFile(wheel) as pip:
                for member in pip.namelist():
                    _add_entry(
                        tar, f"{library[1:]}/{member}", tarfile.REGTYPE, data=pip.read(member)
                    )
    return gzip.compress(plain.getvalue(), 1, mtime=0), _digest(plain.getvalue())


def _digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Registry(ThreadingHTTPServer):
    """Serves each image under any tag, and counts the requests for its manifest."""

    def __init__(self, stock):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.stock = stock
        self.blobs, self.asked, self.held = {}, Counter(), {}

    def _describe(self, kind, data):
        self.blobs[_digest(data)] = data
        return {"mediaType": _OCI + kind, "digest": _digest(data), "size": len(data)}

    def manifest(self, name, tag):
        names = _STOCK_PYTHON if self.stock and name == "python" else _LAYERS[name]
        layers = [_layer(layer) for layer in names]
        oddities = {"Entrypoint": ["/no/such/entrypoint"], "User": "4242"}
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
            "os": "linux",
            "config": {
                "Env": ["PATH=/usr/bin:/bin", f"IMAGE={name}"],
                "Labels": {"tag": tag},
                **(_ODD_TAGS.get(tag, {}) if self.stock else oddities),
            },
            "rootfs": {"type": "layers", "diff_ids": [digest for _, digest in layers]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": _OCI + "manifest.v1+json",
            "config": self._describe("config.v1+json", json.dumps(config).encode()),
            "layers": [self._describe("layer.v1.tar+gzip", data) for data, _ in layers],
        }
        return self.blobs[self._describe("", json.dumps(manifest).encode())["digest"]]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, status = self.server, 200
        name, kind, reference = ["", "", "", *self.path.partition("?")[0].split("/")][-3:]
        if kind == "manifests":
            registry.asked[f"{name}:{reference}"] += 1
            if gate := registry.held.get(f"{name}:{reference}"):
                gate.wait()
        if self.path == "/v2/" or reference in registry.blobs:
            body = registry.blobs.get(reference, b"{}")
        elif kind == "manifests" and name in _LAYERS:
            body = registry.manifest(name, reference)
        else:
            error = {"code": "MANIFEST_UNKNOWN", "message": "nobody has pushed that"}
            status, body = 404, json.dumps({"errors": [error]}).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            is_manifest = kind == "manifests" and status == 200
            self.send_header(
                "Content-Type", _OCI + "manifest.v1+json" if is_manifest else "application/json"
            )
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Docker-Content-Digest", _digest(body))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Containers:
    """Other processes reach the engines through the variables in `env`."""

    def __init__(self, engines=ENGINES, stock=False):
        programs = {"busybox", *engines} | (
            {"podman", "runc"} if engines != ["apptainer"] else set()
        )
        if missing := sorted(name for name in programs if not shutil.which(name, path=_PATH)):
            pytest.skip(f"not installed: {', '.join(missing)}")
        self._engines = engines
        self._service = None
        # Not under pytest's folder: a socket's path holds only about 100 bytes.
        self.folder = folder = Path(tempfile.mkdtemp(prefix="boxes-"))
        self.registry = Registry(stock)
        self.host = f"127.0.0.1:{self.registry.server_port}"
        self.env = {
            "PATH": _PATH,
            "CONTAINERS_CONF": f"{folder}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf",
            "CONTAINERS_REGISTRIES_CONF": f"{folder}/registries.conf",
            "DOCKER_HOST": f"unix://{folder}/api.sock",
            "DOCKER_CONFIG": f"{folder}/docker",
            "APPTAINER_CACHEDIR": f"{folder}/apptainer",
            "APPTAINER_CONFIGDIR": f"{folder}/apptainer",
            "APPTAINER_NOHTTPS": "true",
            "APPTAINER_USERNS": "true",
        }
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        self._limits = [f"nofile=1024:{files}", "nproc=4096:4096"]

    def image(self, name, tag="latest"):
        return f"{self.host}/{name}:{tag}"

    def serves(self, image):
        """Whether a pull of it stays on loopback. A bare name needs "docker.io/library/"."""
        return image.rpartition("/")[0] in (self.host, *_MIRRORED)

    def settings(self, engine):
        """A target's settings for an engine, which keep its containers off the network."""
        arguments = ["--network=none", *(f"--ulimit={limit}" for limit in self._limits)]
        return {
            "engine": engine,
            "engine_args": arguments if engine == "docker" else [],
            "image_cache": f"{self.folder}/images",
        }

    def podman(self, *arguments):
        done = subprocess.run(
            ["podman", *arguments], env=os.environ | self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def containers(self):
        """All that podman and Docker's client have made and not removed."""
        return self.podman("ps", "--all", "--format={{.Names}}").split()

    def __enter__(self):
        folder = self.folder
        threading.Thread(target=self.registry.serve_forever, daemon=True).start()
        (folder / "docker").mkdir()
        (folder / "docker/config.json").write_text("{}")
        (folder / "containers.conf").write_text(
            f'[containers]\nnetns = "none"\ndefault_ulimits = {json.dumps(self._limits)}\n'
            '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
            f'tmp_dir = "{folder}/tmp"\n'
        )
        (folder / "storage.conf").write_text(
            f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/store"\n'
            f'runroot = "{folder}/run"\n'
        )
        (folder / "registries.conf").write_text(
            "".join(
                f'[[registry]]\nprefix = "{prefix}"\nlocation = "{self.host}"\ninsecure = true\n'
                for prefix in (self.host, *_MIRRORED)
            )
        )
        if "docker" in self._engines:
            self._service = subprocess.Popen(
                ["podman", "system", "service", "--time=0", self.env["DOCKER_HOST"]],
                env=os.environ | self.env,
                cwd=folder,
                stderr=subprocess.DEVNULL,
            )
            wait_for((folder / "api.sock").exists)
        return self

    def __exit__(self, *_):
        if self._engines != ["apptainer"]:
            self.podman("rm", "--all", "--force", "--time=0")
        if self._service:
            self._service.terminate()
            self._service.wait()
        self.registry.shutdown()
        self.registry.server_close()
        subprocess.run(["umount", self.folder / "store/overlay"], capture_output=True)
        shutil.rmtree(self.folder, ignore_errors=True)
