"""A real Slurm behind a real sshd on loopback, which cannot see the driver's files.

    with Cluster() as cluster:
        cluster.hide(project)
        toml = cluster.target()

Slurm and sshd run in a mount namespace of their own, so it needs root. Connections pass through
a relay, which can delay them, cut them and refuse them.
"""

import contextlib
import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from .slurm import Slurm, _listens, wait_for

_SSHD = "/usr/sbin/sshd"
_REPOSITORY = Path(__file__).parent.parent.parent


class Relay:
    """Passes connections on to a port. `delay` is the seconds that a round trip gains."""

    def __init__(self, port, to):
        self.delay = 0.0
        self.is_down = False
        self.connections = 0
        self.moved = {"up": 0, "down": 0}
        self.cut_at = {}
        """By direction: the count of bytes at which to cut, once."""
        self._to, self._open = to, []
        self._listener = socket.create_server(("127.0.0.1", port))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if self.is_down:
                    near.close()
                    continue
                self.connections += 1
                far = socket.create_connection(("127.0.0.1", self._to))
                self._open += [near, far]
                for way, source, sink in (("up", near, far), ("down", far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line = queue.SimpleQueue()
                    threading.Thread(
                        target=self._take, args=(way, source, line), daemon=True
                    ).start()
                    threading.Thread(target=self._give, args=(line, sink), daemon=True).start()

    def _take(self, way, source, line):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.moved[way] += len(data)
                if self.moved[way] >= self.cut_at.get(way, float("inf")):
                    del self.cut_at[way]
                    self.cut()
                line.put((time.monotonic() + self.delay / 2, data))
        line.put(None)

    def _give(self, line, sink):
        with contextlib.suppress(OSError):
            for due, data in iter(line.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        """End the connections that are open, with whatever is on its way."""
        ends, self._open = self._open, []
        for end in ends:
            with contextlib.suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()


class Cluster(Slurm):
    """`home` is a folder that the tests see too. `python` is one without our packages."""

    def __init__(self, hides_packages=True, **options):
        if not (os.path.exists(_SSHD) and shutil.which("ssh")):
            pytest.skip("needs openssh-server and openssh-client")
        if os.geteuid() or subprocess.call(["unshare", "--mount", "true"]):
            pytest.skip("only root can hide folders from a cluster")
        super().__init__(**options)
        self.env.pop("LEDGER", None)  # A project ends all that bears its mark.
        self.home, self.config = self.folder / "home", self.folder / "ssh_config"
        self.workdir = self.home / "work"
        self.python = os.path.realpath(sys.executable)
        self.relay = None
        self._hidden = [sys.prefix, _REPOSITORY / "src"] if hides_packages else []
        self._namespace = None

    def _inside(self, *command):
        return ["nsenter", f"--mount=/proc/{self._namespace.pid}/ns/mnt", *command]

    def hide(self, folder):
        subprocess.run(self._inside("mount", "-t", "tmpfs", "none", folder), check=True)

    def _spawn(self, name, *command, **env):
        super()._spawn(name, *self._inside(*command), **env)

    def _start(self):
        self._namespace = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.env,
        )
        self._namespace.stdout.readline()
        for folder in self._hidden:
            if not self.python.startswith(f"{folder}/"):
                self.hide(folder)
        super()._start()
        self._start_sshd()

    def _start_sshd(self):
        folder, port, relayed = self.folder, self.free_port(), self.free_port()
        self.home.mkdir()
        os.makedirs("/run/sshd", exist_ok=True)
        for key in ("host", "user", "stranger"):
            self.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        known = (folder / "host.pub").read_text()
        (folder / "known_hosts").write_text(f"cluster {known}")
        (self.home / ".bash_profile").write_text("echo Welcome; export FROM_PROFILE=yes\n")
        (folder / "sshd_config").write_text(f"""
            ListenAddress 127.0.0.1:{port}
            HostKey {folder}/host
            AuthorizedKeysFile {folder}/user.pub
            PidFile none
            StrictModes no
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            PermitRootLogin prohibit-password
            PermitUserRC no
            AcceptEnv LEDGER GATES
            SetEnv SLURM_CONF={self.conf} HOME={self.home}
        """)
        self.config.write_text(f"""
            Host stranger
                IdentityFile {folder}/stranger
            Host * !stranger
                IdentityFile {folder}/user
            Host *
                HostName 127.0.0.1
                HostKeyAlias cluster
                Port {relayed}
                KexAlgorithms curve25519-sha256
                IdentitiesOnly yes
                IdentityAgent none
                BatchMode yes
                UserKnownHostsFile {folder}/known_hosts
        """)
        self._spawn("sshd", _SSHD, "-D", "-e", "-f", folder / "sshd_config")
        self._await("sshd", lambda: _listens(port))
        self.port, self.relay = relayed, Relay(relayed, port)

    def stop(self):
        if self.relay:
            self.relay.close()
        super().stop()
        if self._namespace:
            self._namespace.communicate()

    def agents(self):
        """The processes that serve a driver on the login node."""
        below = psutil.Process(self._daemons["sshd"].pid).children(recursive=True)
        found = []
        for process in below:
            with contextlib.suppress(psutil.Error):
                found += [process] * ("batchyard-agent" in " ".join(process.cmdline()))
        return found

    def target(self, variables=None, **settings):
        """A target's TOML. A login gets `variables`, of which sshd accepts LEDGER and GATES."""
        arguments = ["-F", str(self.config)]
        if variables:
            arguments += ["-oSetEnv=" + " ".join(f"{k}={v}" for k, v in variables.items())]
        usual = {"backend": "slurm", "host": "login", "workdir": str(self.workdir)}
        usual |= {"python": self.python, "ssh": arguments + settings.pop("more", [])}
        return "\n".join(f"{k} = {json.dumps(v)}" for k, v in (usual | settings).items())

    def wait_until_idle(self):
        wait_for(lambda: not self.run("squeue", "--noheader"), "the queue to empty")


@pytest.fixture(scope="session")
def _ssh_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def ssh_cluster(_ssh_cluster, project):
    """The cluster, with a workdir for this test, and unable to see the project."""
    cluster = _ssh_cluster
    cluster.hide(project.folder)
    cluster.workdir = project.folder.parent / "scratch"
    yield cluster
    cluster.relay.is_down, cluster.relay.cut_at = False, {}
    cluster.relay.cut()  # That ends the shared connection too, which would stay for minutes.
