import os

import pytest

from batchyard import Batch
from testbeds.containers import ENGINES, Containers


@pytest.fixture(scope="session")
def testbed():
    with Containers() as bed:
        yield bed


@pytest.fixture
def bed(testbed, project, monkeypatch):
    """The engines, for a test that must leave no container behind."""
    for name, text in testbed.env.items():
        monkeypatch.setenv(name, text)
    yield testbed
    assert testbed.containers() == []


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def batch_in(bed, project):
    """Makes a batch whose jobs run in an image."""

    def make(engine, image="busybox", settings=None, **options):
        settings = bed.settings(engine) | (settings or {})
        return Batch("boxed", image=bed.image(image), settings=settings, **options)

    return make


@pytest.fixture
def gated(bed, project):
    """Writes x.py, whose one job runs `script` in a container that sees the ledger and gates."""

    def write(engine, script, settings=None, **options):
        project.ledger_file.touch()
        options |= {
            "image": bed.image("busybox"),
            "settings": bed.settings(engine) | (settings or {}),
            "mounts": [f"{name}={os.environ[name]}" for name in ("LEDGER", "GATES")],
        }
        project.write(
            "x.py",
            f"""
            from batchyard import Batch
            batch = Batch("gated", **{options!r})
            batch.shell({script!r}, name="job", outputs={{"out": "out"}})
            batch.run()
            """,
        )

    return write
