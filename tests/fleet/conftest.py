import json

import pytest
from click.testing import CliRunner

from batchyard.cli.fleet import fleet
from fleet.elastic import create_fleet, run_instances
from fleet.fake_ec2 import REGION, FakeEc2


@pytest.fixture
def ec2(monkeypatch, tmp_path):
    with FakeEc2() as fake:
        monkeypatch.setenv("AWS_ENDPOINT_URL_EC2", fake.url)
        monkeypatch.setenv("AWS_REGION", REGION)
        monkeypatch.setenv("AWS_DEFAULT_REGION", REGION)
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
        yield fake


@pytest.fixture
def config(ec2, tmp_path):
    """The path of a config for the cluster "lab", whose launch templates exist."""
    resources = {
        "single": run_instances(),
        "narrow": create_fleet(ec2.subnets[:1]),
        "wide": create_fleet(ec2.subnets),
    }
    ec2.add_templates("lab", {"q": resources})
    path = tmp_path / "fleet-config.json"
    path.write_text(json.dumps({"q": resources}))
    return path


@pytest.fixture
def command():
    """Run a `fleet` command in this process, and let its errors through."""

    def run(*arguments):
        result = CliRunner().invoke(fleet, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run
