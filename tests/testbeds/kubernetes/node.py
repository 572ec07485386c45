"""A real Kubernetes node with a network of its own, and bridges between that and loopback."""

import contextlib
import ctypes
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

from support import wait_for
from testbeds.containers import Registry

_PATH = os.pathsep.join(["/opt/kubernetes/bin", os.environ["PATH"], "/usr/sbin"])
_PROGRAMS = "kubelet kube-apiserver etcd containerd runc ip busybox unshare openssl".split()  # noqa: SIM905
_CLONE_NEWNET = 0x40000000


class Bridge:
    """Passes each connection to `listener` on to the socket that `connect` gives."""

    def __init__(self, listener, connect):
        self.port = listener.getsockname()[1]
        self.is_down = False
        """While it is set, connections break."""
        self._listener, self._connect = listener, connect
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with contextlib.suppress(OSError, RuntimeError), near, self._connect() as far:
            back = threading.Thread(target=self._pump, args=[far, near], daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 18)) and not self.is_down:
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Node:
    """Its pods reach nothing but the ports given to `expose`, and need `hostNetwork` for those.

    Images come from the registry of `testbeds.containers`, in Docker Hub's place.
    """

    def __init__(self, cores=1):
        """`cores` is how many the node claims to have at least, so that pods fit side by side."""
        if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
            pytest.skip(f"not installed: {', '.join(missing)}")
        if os.geteuid():
            pytest.skip("a Kubernetes node needs root")
        self._times, self._exposed = -(-cores // os.cpu_count()), set()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        with self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        later, token = self._stack.callback, os.urandom(16).hex()
        self.token = token
        self.folder = Path(tempfile.mkdtemp(prefix="batchyard-node-"))
        later(shutil.rmtree, self.folder)
        later(wait_for, self._remove_control_groups)
        registry = self._stack.enter_context(Registry(stock=True))
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        later(registry.shutdown)
        script = ["bash", Path(__file__).with_name("node.sh"), str(registry.server_port)]
        script += [token, self.folder.name, str(self._times)]
        self._process = subprocess.Popen(
            ["unshare", "-nmpf", "--mount-proc", "--kill-child", *script],
            cwd=self.folder,
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        later(self._process.communicate)
        self._await((self.folder / "started").exists)
        # A socket belongs to the network of the thread that made it.
        self._inside = self._stack.enter_context(ThreadPoolExecutor(1, initializer=self._enter))
        self.expose(registry.server_port)
        self.certificate = self.folder / "pki/apiserver.crt"
        self._await((self.folder / "pki/apiserver.key").exists)
        self.admin = httpx2.Client(
            base_url=f"https://127.0.0.1:{self.bridge().port}",
            verify=ssl.create_default_context(cafile=self.certificate),
            headers={"Authorization": f"Bearer {token}"},
            timeout=120,
            trust_env=False,
        )
        later(self.admin.close)
        self._await(lambda: self._has("/readyz"))
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        self._await(lambda: self._has("/api/v1/nodes/node1"))

    def _enter(self):
        with open(f"/proc/{self._process.pid}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET) == 0

    def _await(self, condition):
        wait_for(lambda: self._process.poll() is not None or condition(), 240)
        assert self._process.poll() is None, "the node did not start"

    def _has(self, path):
        with contextlib.suppress(httpx2.TransportError):
            if self.admin.get(path).is_success:
                return True
        return threading.Event().wait(0.2)

    def _remove_control_groups(self):
        top = Path("/sys/fs/cgroup")
        groups = [*top.glob(self.folder.name), *top.glob(f"*/{self.folder.name}")]
        for group in groups:
            for folder, _, _ in os.walk(group, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        return not groups

    def bridge(self):
        """A new way to the API server from this machine's loopback."""

        def connect():
            return self._inside.submit(socket.create_connection, ("127.0.0.1", 6443)).result()

        bridge = Bridge(socket.create_server(("127.0.0.1", 0)), connect)
        self._stack.callback(bridge.close)
        return bridge

    def expose(self, port):
        """Let pods reach a port of this machine's loopback, at the same address."""
        if (address := ("127.0.0.1", port)) not in self._exposed:
            self._exposed.add(address)
            listener = self._inside.submit(socket.create_server, address).result()
            self._stack.callback(Bridge(listener, lambda: socket.create_connection(address)).close)
