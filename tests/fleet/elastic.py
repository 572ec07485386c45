"""A real Slurm, set up by `fleet slurm-conf`, whose instances come from the fake EC2."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from fleet.fake_ec2 import LAUNCHES, REGION, FakeEc2
from testbeds.slurm import Slurm, wait_for

BATCHYARD = [sys.executable, "-m", "batchyard"]

# From 23.11 on, Slurm takes a node's address from its registration. On loopback every connection
# comes from 127.0.0.1, so this library makes an instance's come from its own address.
_OWN_ADDRESS = """
#include <arpa/inet.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
int connect(int fd, const struct sockaddr *to, socklen_t size) {
    struct sockaddr_in own = {.sin_family = AF_INET};
    const char *address = getenv("OWN_ADDRESS");
    if (to->sa_family == AF_INET && address && inet_aton(address, &own.sin_addr))
        bind(fd, (struct sockaddr *)&own, sizeof own);
    return syscall(SYS_connect, fd, to, size);
}
"""


def run_instances(instance_type="c5.large"):
    return {
        "Api": "run-instances",
        "CapacityType": "on-demand",
        "Instances": [{"InstanceType": instance_type}],
    }


def create_fleet(subnets, types=("c5.large", "m5.large"), capacity_type="on-demand", **more):
    return {
        "Api": "create-fleet",
        "CapacityType": capacity_type,
        "Instances": [{"InstanceType": each} for each in types],
        "Networking": {"SubnetIds": list(subnets)},
        **more,
    }


class Elastic(contextlib.ExitStack):
    """The cluster "lab". Its queue "q" has the resources "a" (a Spot fleet) and "b", in that order.

    Each node has two CPUs. With `boots`, an instance runs `start-slurmd` under a host name of its
    own, so that its slurmd listens on the instance's address. `flags` go to `slurm-conf`,
    and `parameters` into SlurmctldParameters.
    """

    def __init__(self, *flags, boots=True, parameters=()):
        super().__init__()
        if os.geteuid() != 0:
            pytest.skip("needs root, to give each instance its own host name")
        if not shutil.which("gcc"):
            pytest.skip("needs gcc, to give each instance its own address")
        self.boots = boots
        self._flags = flags
        self._parameters = ["power_save_interval=1", "power_save_min_interval=0", *parameters]
        self._booted = {}

    def __enter__(self):
        self.slurm = slurm = Slurm(nodes=0)
        self.callback(slurm.stop)
        self.ec2 = ec2 = self.enter_context(FakeEc2())
        self.folder = slurm.folder / "fleet"
        try:
            self._set_up(slurm, ec2)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind, error, traceback):
        if error:
            error.add_note(self.slurm.logs() + "\n--- fleet.log\n" + self.log())
        return super().__exit__(kind, error, traceback)

    def _set_up(self, slurm, ec2):
        library = slurm.folder / "own-address.so"
        compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(compiler, input=_OWN_ADDRESS, text=True, check=True)
        ec2.on_start, ec2.on_end = self._power_on, self._power_off
        config = {"q": {"a": create_fleet(ec2.subnets, capacity_type="spot"), "b": run_instances()}}
        ec2.add_templates("lab", config)
        self.config = slurm.folder / "fleet-config.json"
        self.config.write_text(json.dumps(config))

        keys = slurm.folder / "credentials"
        keys.write_text("[default]\naws_access_key_id=testing\naws_secret_access_key=testing\n")
        slurm.env |= {
            "AWS_ENDPOINT_URL_EC2": ec2.url,
            "AWS_SHARED_CREDENTIALS_FILE": str(keys),
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "BATCHYARD_FLEET_DIR": str(self.folder),
        }
        slurm.settings["SlurmdPort"] = slurm.free_port()
        slurm.settings["SlurmctldParameters"] = ",".join(self._parameters)
        slurm.settings["ReturnToService"] = 0  # Slurm's default
        slurm.settings["AuthInfo"] += ",cred_expire=10"  # a requeued job waits this long
        include = self.fleet(
            *("slurm-conf", "--config", self.config, "--cluster=lab", f"--region={REGION}"),
            *("--nodes=3", "--idle-time=2", "--shutdown-time=1", *self._flags),
        ).stdout
        slurm.lines.append(include)
        slurm.start()

    def fleet(self, *arguments, status=0, **env):
        done = subprocess.run(
            [*BATCHYARD, "fleet", *arguments],
            env=self.slurm.env | env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done

    def reconcile(self):
        """Run it as cron would."""
        subprocess.run([self.folder / "reconcile"], env={}, check=True)

    def submit(self, *flags):
        """Submit a job that takes its nodes whole."""
        command = ["sbatch", "--parsable", "-pq", "--exclusive", *flags, "--wrap", "sleep 600"]
        return self.slurm.run(*command, cwd=self.slurm.folder)

    def job_state(self, job):
        return self.slurm.run("squeue", "-hj", job, "-t", "all", "-o", "%T")

    def node(self, name):
        """Slurm's own word on a node: its state flags, address and reason."""
        fields = "StateComplete:|,NodeAddr:|,Reason:"
        state, address, reason = self.slurm.run("sinfo", "-hNn", name, "-O", fields).split("|")
        return set(state.split("+")), address, reason

    def await_node(self, name, *flags):
        wait_for(lambda: set(flags) <= self.node(name)[0], f"{name} to be {flags}", every=0.25)

    def await_instance(self, name):
        """The id of a node's instance, once Slurm has its address."""
        pattern = rf"{name} is (i-\w+) at"
        return wait_for(lambda: re.findall(pattern, self.log()), f"an instance for {name}")[-1]

    def kill_resume_at_its_launch(self):
        """The first `resume` dies before it hears from EC2. Returns an event that tells when."""
        killed = threading.Event()

        def kill(action, _):
            if action in LAUNCHES and not killed.is_set():
                os.kill(int(re.search(r"resume\[(\d+)\]", self.log())[1]), signal.SIGKILL)
                killed.set()

        self.ec2.after = kill
        return killed

    def await_log(self, text):
        wait_for(lambda: text in self.log(), f"{text!r} in the log")

    def log(self):
        return (self.folder / "fleet.log").read_text()

    def boot(self, address):
        """Do what the instance with this address does as it boots."""
        own = f'OWN_ADDRESS="$1" LD_PRELOAD={self.slurm.folder}/own-address.so'
        script = f'hostname "$1" && {own} exec {self.folder}/start-slurmd "$1"'
        self.slurm.start_daemon(address, "unshare", "--uts", "sh", "-c", script, "-", address)

    def _power_on(self, instance):
        if self.boots:
            self._booted[instance.id] = instance.private_ip_address
            self.boot(instance.private_ip_address)

    def _power_off(self, instance):
        if instance.id in self._booted:
            self.slurm.stop_daemon(self._booted[instance.id])
