"""The least that a cloud provider can be: it starts each launch's commands as processes here.

They run on a Python with no site-packages, in a folder of their own, so all that they know of the
driver comes through the bucket. The real back ends add containers, and a service's own rules.
"""

import os
import signal
import subprocess
import sys

from batchyard.backends.abilities import Abilities
from batchyard.backends.remote.backend import RemoteBackend
from batchyard.backends.remote.cloud import CloudProvider, CloudSettings
from batchyard.backends.remote.provider import Limits, ProviderStatus


class Provider(CloudProvider):
    title = "The plain cloud"
    limits = Limits(array_size=100, poll_gap=0.1)
    index_variable = "PLAIN_INDEX"

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.fails_together = settings.workdir.startswith("gs:")
        self.volume = os.environ["PLAIN_VOLUME"]
        self.tasks = {}

    def shape(self, submission):
        return self.launch(submission)

    def requests(self, array):
        return []

    def _start(self, command, variables):
        if command[0] == "python3":
            command = [sys.executable, "-I", "-S", *command[1:]]
        return subprocess.Popen(
            command,
            env=os.environ | variables,
            cwd=self.volume,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def submit(self, array):
        launch = array.shape
        secrets = {name: os.environ[f"PLAIN_SECRET_{source}"] for name, source in launch.secrets}
        for index in range(len(array.submissions)):
            variables = {**self.variables(array), "PLAIN_INDEX": str(index)}
            job = ("true",) if launch.image == "deaf" else launch.job
            self.tasks[array.name, index] = [self._start(launch.stager, variables | secrets)]
            self.tasks[array.name, index] += [self._start(job, variables)] if job else []
        return array.name

    def find(self, names):
        return {}

    def poll(self, arrays):
        def sight(task):
            return ProviderStatus("running" if task[0].poll() is None else "ended")

        return {a.name: {i: sight(self.tasks[a.name, i]) for i in a.indexes} for a in arrays}

    def cancel(self, arrays):
        if self.fails_together:
            return self.cancel_by_marker(arrays)
        for array in arrays:
            for index in array.indexes:
                self.tasks[array.name, index][0].send_signal(signal.SIGTERM)
        return None


class PlainCloud(RemoteBackend):
    Settings = CloudSettings
    Provider = Provider
    abilities = Abilities(images=True, secrets=("aws",), confines=True)
