import atexit
import gc
import os
import shutil
import signal
import tempfile

import pytest

from batchyard.runtime.base import files
from support import Project

pytest_plugins = [
    "testbeds.accounts",
    "testbeds.buckets",
    "testbeds.conda",
    "testbeds.aws",
    "testbeds.google_batch",
    "testbeds.kubernetes",
    "testbeds.pubsub",
    "testbeds.ssh",
]

# No test may reach a real service or a metadata address, or read the settings of whoever runs it.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_CONFIG_FILE="/dev/null",
    AWS_SHARED_CREDENTIALS_FILE="/dev/null",
    NO_GCE_CHECK="true",
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    # Or Google's SDK asks about each bucket on a thread, and a test that counts requests sees that.
    DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA="true",
    MINIO_UPDATE="off",
    MINIO_CALLHOME_ENABLE="off",
    DOCKER_HOST="unix:///nonexistent/docker.sock",
    KUBECONFIG="/nonexistent",
    KUBERNETES_SERVICE_HOST="",
    XDG_CONFIG_HOME="/nonexistent",
)
# Nor may it write to their cache, where digests are remembered.
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="batchyard-tests-cache-")
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)
for name in list(os.environ):
    if name.startswith("BATCHYARD_") and not name.startswith("BATCHYARD_TEST_"):
        del os.environ[name]

# With the SDKs and pandas loaded, the collector would take much of each test's time.
gc.set_threshold(50_000)

# `nohup` and `&` ignore these, and so would the commands that tests send them to.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    is_forbidden = os.environ.get("BATCHYARD_TEST_NO_SKIPS") and not item.get_closest_marker("live")
    is_example = isinstance(item, pytest.DoctestItem)
    if report.skipped and is_forbidden and not is_example:
        report.outcome = "failed"
        report.longrepr = f"skipped, where every engine should be installed: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _no_unexpected_event(caplog):
    """`Project.finish` checks the same of a command."""
    yield
    assert not [r.message for r in caplog.get_records("call") if "unexpected event" in r.message]


@pytest.fixture
def driver_reads(monkeypatch):
    """The names of the large files that this process has hashed."""
    names, digest_file = [], files.digest_file

    def noting(path, status, *rest):
        if status.st_size >= files.LARGE:
            names.append(os.path.basename(path))
        return digest_file(path, status, *rest)

    monkeypatch.setattr(files, "digest_file", noting)
    return names


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project folder, which is current."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    project = Project(folder)
    yield project
    project.close()
