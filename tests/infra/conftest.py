import os

import pytest
from click.testing import CliRunner

from batchyard.cli import main


@pytest.fixture
def infra(project, monkeypatch):
    """Runs `batchyard infra aws ...` in this process. Without `cloud` there is no region."""
    for name in list(os.environ):
        if name.startswith("AWS_ENDPOINT_URL") or name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
            monkeypatch.delenv(name)

    def run(*arguments, status=0, answer=None):
        words = ["infra", "aws", *arguments]
        result = CliRunner().invoke(main, words, input=answer, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def cloud(infra, monkeypatch):
    from moto import mock_aws

    from infra.cloud import Cloud

    monkeypatch.setattr("batchyard.infra.stack.POLL_SECONDS", 0)
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    with mock_aws():
        cloud = Cloud(monkeypatch)
        monkeypatch.setenv("AWS_REGION", cloud.region)
        yield cloud
