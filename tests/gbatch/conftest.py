import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from batchyard.cli import main

CONFIGS = Path(__file__).parent / "configs"
SOUND = {
    "project_id": "lab-project",
    "region": "us-east1",
    "job_prefix": "try-",
    "machine_type": "n2-standard-4",
    "memory_mib": "256",
    "script_text": "'true'",
}


@pytest.fixture
def config(project, monkeypatch):
    """Writes c.yaml: one of `CONFIGS`, or a sound one with these keys changed or, if None, gone."""
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT", raising=False)

    def write(name=None, **keys):
        lines = [f"{key}: {text}\n" for key, text in (SOUND | keys).items() if text is not None]
        project.write("c.yaml", (CONFIGS / f"{name}.yaml").read_text() if name else "".join(lines))

    write()
    return write


@pytest.fixture
def gbatch(config):
    """Calls the command in this process. What it printed as JSON is the result's `job`."""

    def call(*flags, status=0):
        arguments = ["gbatch", "--config_file", "c.yaml", *flags]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        result.job = json.loads(result.stdout) if result.stdout.startswith("{") else None
        return result

    return call
