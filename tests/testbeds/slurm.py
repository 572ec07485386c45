"""A private, real Slurm cluster on this machine, for tests.

    with Slurm(accounting=True) as slurm:
        job = slurm.run("sbatch", "--parsable", "--wrap", "true")

It has its own folder, key and loopback ports, so several can run at once. Other processes
reach it through the environment in `slurm.env`.
"""

import contextlib
import getpass
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
# Below the range that the kernel hands out, so no outgoing connection takes one meanwhile.
_PORTS = range(15_000, 30_000)


def wait_for(condition, what, timeout=120, every=0.1):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(every)
    return value


class Slurm:
    """A controller and `nodes` running nodes, n1 and up, in the default partition "main".

    The nodes claim `cpus` and `memory` (MB) whatever the machine has. `accounting` starts slurmdbd,
    which sacct needs. `cgroups` enforces memory limits and needs root. `settings` adds to or
    replaces slurm.conf's one-value settings, and `lines` are appended to it. Both may still be
    changed, as attributes, before `start()`. Without Slurm the test is skipped.
    """

    def __init__(
        self,
        *,
        nodes=2,
        cpus=8,
        memory=4000,
        accounting=False,
        cgroups=False,
        settings=None,
        lines=(),
    ):
        programs = ["munged", "slurmctld", "slurmd", "sbatch"]
        programs += ["slurmdbd", "mariadbd"] if accounting else []
        if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
            pytest.skip(f"needs Slurm, and these are not installed: {', '.join(missing)}")
        if cgroups and os.geteuid() != 0:
            pytest.skip("Slurm needs root to use cgroups")

        # Not under pytest's folder: a socket's path holds only about 100 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.conf = self.folder / "slurm.conf"
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "SBATCH_"))},
            "PATH": _PATH,
            "SLURM_CONF": str(self.conf),
        }
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self._accounting = accounting
        self._daemons = {}
        self._claims = []
        self.settings = self._default_settings(cgroups) | (settings or {})
        self.lines = [
            f"NodeName={name} NodeAddr=127.0.0.1 Port={self.free_port()} "
            f"CPUs={cpus} RealMemory={memory}"
            for name in self.nodes
        ]
        if self.nodes:
            self.lines.append(f"PartitionName=main Nodes={','.join(self.nodes)} Default=YES")
        self.lines += lines

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Start everything, and return once the nodes can take jobs."""
        try:
            self._start()
        except BaseException as error:
            error.add_note(self.logs())
            self.stop()
            raise
        return self

    def stop(self):
        """End all jobs and daemons, and remove the folder."""
        if "slurmctld" in self._daemons and any(map(_is_slurmd, self._daemons)):
            with contextlib.suppress(TimeoutError):  # what is left is killed below
                self._output("scancel", "--me")
                wait_for(lambda: not self._output("squeue", "-ht", "R,CG"), "jobs to end", 10)
        for name in reversed(list(self._daemons)):
            self.stop_daemon(name, signal.SIGTERM if name == "munged" else signal.SIGKILL)
        for claim in self._claims:
            claim.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *command, **options):
        """The output of a command, such as squeue, that must succeed."""
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, **options)
        assert done.returncode == 0, f"{command} failed: {done.stdout}{done.stderr}"
        return done.stdout.strip()

    def start_daemon(self, name, *command):
        """Start "slurmctld", the slurmd of the node `name`, or a command that becomes a slurmd."""
        usual = ["slurmctld", "-D"] if name == "slurmctld" else ["slurmd", "-D", "-b", "-N", name]
        self._spawn(name, *(command or usual))

    def stop_daemon(self, name, how=signal.SIGKILL):
        """End a daemon by its name. A node loses its jobs with it, as when its power is cut."""
        daemon = self._daemons.pop(name)
        doomed = []
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(daemon.pid)
            doomed += process.children(recursive=True)
            if process.name() == "slurmd":
                doomed += self._steps_of("".join(process.cmdline()[-1:]))
        daemon.send_signal(how)
        daemon.wait()
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def free_port(self):
        """A loopback port that nothing listens on and that no other testbed will choose."""
        for port in random.SystemRandom().sample(_PORTS, 200):
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0batchyard-test-port-{port}")
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            except OSError:
                claim.close()
                continue
            self._claims.append(claim)
            return port
        raise OSError("found no free port")

    def logs(self, lines=30):
        """The end of every daemon's log, for a failing test to show."""
        return "\n".join(
            f"--- {log.name}\n" + "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
            for log in sorted(self.folder.glob("*.log"))
        )

    def _default_settings(self, cgroups):
        folder, port = self.folder, self.free_port()
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmctldPort": port,
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            "SlurmUser": getpass.getuser(),
            "SlurmdUser": getpass.getuser(),
            "AuthInfo": f"socket={folder}/munge.sock",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool-%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "slurmd-%n.pid",
            "MailProg": "/bin/true",
            "MpiDefault": "none",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU_Memory",
            "DefMemPerCPU": 100,
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
            "ReturnToService": 2,
            "KillWait": 2,
        }
        # Set up by .ci/current-slurm, a release is not where it was built to be.
        plugins = Path(shutil.which("slurmctld", path=_PATH)).parent.parent / "plugins"
        if plugins.is_dir():
            settings["PluginDir"] = plugins
        if cgroups:
            settings |= {
                "ProctrackType": "proctrack/cgroup",
                "TaskPlugin": "task/cgroup",
                "JobAcctGatherType": "jobacct_gather/linux",
                # Cgroups are named after job ids, which two clusters must therefore not share.
                "FirstJobId": port * 2000,
            }
        if self._accounting:
            settings |= {
                "AccountingStorageType": "accounting_storage/slurmdbd",
                "AccountingStorageHost": "127.0.0.1",
                "AccountingStoragePort": self.free_port(),
                "AccountingStoragePass": folder / "munge.sock",
            }
        return settings

    def _start(self):
        folder = self.folder
        (folder / "state").mkdir()
        self._write("slurm.conf", self.settings, self.lines)
        plugin = "cgroup/v1" if Path("/sys/fs/cgroup/memory").is_dir() else "autodetect"
        limits = {"CgroupPlugin": plugin, "ConstrainRAMSpace": "yes", "ConstrainSwapSpace": "yes"}
        self._write("cgroup.conf", limits)

        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={folder}/munge.{suffix}" for flag, suffix in files.items()]
        self._spawn("munged", "munged", "--foreground", "--force", *flags)
        self._await("munged", (folder / "munge.sock").exists)

        if self._accounting:
            self._start_accounting()
        self.start_daemon("slurmctld")
        self._await("slurmctld", lambda: _listens(self.settings["SlurmctldPort"]))
        for name in self.nodes:
            self.start_daemon(name)
        for name in self.nodes:
            self._await(name, lambda n=name: self._output("sinfo", "-hn", n, "-o%t") == "idle")

    def _start_accounting(self):
        folder, port = self.folder, self.settings["AccountingStoragePort"]
        database = [
            "--no-defaults",
            f"--user={getpass.getuser()}",
            f"--datadir={folder}/db",
            "--innodb-log-file-size=8M",
            "--innodb-flush-log-at-trx-commit=0",
        ]
        self.run("mariadb-install-db", *database, "--skip-test-db")
        sock = folder / "db.sock"
        self._spawn("mariadbd", "mariadbd", *database, "--skip-networking", f"--socket={sock}")
        ping = ["mariadb-admin", "--no-defaults", f"--socket={sock}", "ping"]
        self._await("mariadbd", lambda: self._output(*ping))
        settings = {
            "DbdHost": "localhost",
            "DbdPort": port,
            **{name: self.settings[name] for name in self.settings.keys() & {"PluginDir"}},
            "CommunicationParameters": "NoInAddrAny",
            "SlurmUser": getpass.getuser(),
            "AuthInfo": self.settings["AuthInfo"],
            "StorageType": "accounting_storage/mysql",
            "StorageUser": getpass.getuser(),
            "PidFile": folder / "slurmdbd.pid",
        }
        self._write("slurmdbd.conf", settings)
        self._spawn("slurmdbd", "slurmdbd", "-D", MYSQL_UNIX_PORT=str(sock))
        self._await("slurmdbd", lambda: _listens(port))

    def _write(self, name, settings, lines=()):
        path = self.folder / name
        path.touch(0o600)
        path.write_text("\n".join([*(f"{k}={v}" for k, v in settings.items()), *lines, ""]))

    def _spawn(self, name, *command, **env):
        with open(self.folder / f"{name}.log", "ab") as log:
            self._daemons[name] = subprocess.Popen(
                command,
                env=self.env | env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _await(self, name, ready):
        wait_for(lambda: self._daemons[name].poll() is not None or ready(), f"{name} to start")
        assert self._daemons[name].poll() is None, f"{name} ended at once"

    def _output(self, *command):
        return subprocess.run(command, env=self.env, capture_output=True, text=True).stdout.strip()

    def _steps_of(self, node):
        """A node's slurmstepd processes and their jobs. They are no children of its slurmd."""
        found = []
        prefix = f"{self.folder}/spool-{node}/"
        for process in psutil.process_iter(["name"]):
            if process.info["name"] == "slurmstepd":
                with contextlib.suppress(psutil.Error):
                    if any(c.laddr.startswith(prefix) for c in process.net_connections("unix")):
                        found += [process, *process.children(recursive=True)]
        return found


def _is_slurmd(daemon):
    return daemon not in ("munged", "mariadbd", "slurmdbd", "slurmctld", "sshd")


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
