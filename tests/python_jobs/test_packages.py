"""What happens to finished jobs when an installed package changes."""

import json
import shutil
import sys
from importlib import metadata

import pytest

from batchyard import Batch, InvalidInput
from batchyard.runtime.python import packages

SCRIPT = """
from batchyard import Batch

def make(n):
    import gauge
    return gauge.Reading()

batch = Batch("x", {options})
jobs = [batch.python(make, n, name=f"make/{{n}}") for n in range(3)]
batch.python(abs, 1, name="plain", track=[])
"""


@pytest.fixture
def install(project, monkeypatch):
    """Installs a version of `fine-gauge`, whose module is `gauge`, as pip would."""
    site = project.folder.parent / "site-packages"
    monkeypatch.setenv("PYTHONPATH", str(site))

    def install(version, source="class Reading: pass", site=site):
        shutil.rmtree(site, ignore_errors=True)
        (site / f"fine_gauge-{version}.dist-info").mkdir(parents=True)
        (site / f"fine_gauge-{version}.dist-info/RECORD").write_text("gauge.py,,\n")
        (site / f"fine_gauge-{version}.dist-info/METADATA").write_text("Name: fine-gauge\n")
        (site / "gauge.py").write_text(source)

    return install


@pytest.mark.slow
def test_versions_agree_with_the_standard_library():
    import google.protobuf  # noqa: F401
    import sklearn  # noqa: F401
    import yaml  # noqa: F401

    found = packages.versions(sys.modules)
    assert {"scikit-learn", "numpy", "pyyaml", "protobuf"} <= found.keys()
    assert found == {name: metadata.version(name) for name in found}
    assert found.items() <= packages.installed(sys.path).items()


@pytest.mark.slow
def test_a_changed_package_is_told_once_and_reruns_nothing(project, install):
    project.write("x.py", SCRIPT.format(options="") + "batch.run()")
    install("1.0")
    assert "warning" not in project.python("x.py").stderr + project.python("x.py").stderr
    install("2.0")
    told = project.python("x.py").stderr
    assert told.count("fine-gauge was 1.0 and is now 2.0") == 1 and "4 reused" in told
    assert "fine-gauge was 1.0 and is now 2.0" in project.cli("why", "make/2").stdout
    assert json.loads(project.cli("why", "make/2", "--json").stdout)["packages"] == {
        "fine-gauge": "1.0"
    }
    assert "gauge" not in project.cli("why", "plain").stdout


@pytest.mark.slow
def test_a_tracked_package_reruns_its_jobs(project, install):
    project.write("x.py", SCRIPT.format(options="track=['Fine_Gauge']") + "batch.run()")
    install("1.0")
    project.python("x.py")
    assert set(project.states("run", "x.py").values()) == {"reused"}
    install("2.0")
    jobs = project.jobs("run", "x.py")
    assert jobs["make/1"]["why"] == 'package "fine-gauge" changed from 1.0 to 2.0'
    assert (jobs["make/1"]["state"], jobs["plain"]["state"]) == ("succeeded", "reused")


def test_a_package_that_cannot_be_tracked_is_refused(project):
    batch = Batch("x")
    batch.python(abs, 1, track=["sklearn"])
    batch.python(abs, 2, track="numpy", requirements=["numpy"])
    with pytest.raises(InvalidInput) as caught:
        batch.run()
    assert caught.value.faults[0].endswith('did you mean "scikit-learn"?')
    assert "pin a version in requirements" in caught.value.faults[1]


@pytest.mark.slow
def test_a_stored_result_that_no_longer_loads_is_explained(project, install):
    script = SCRIPT.format(options="")
    project.write("x.py", script + "batch.run()")
    project.write("here.py", script + "batch.run(quiet=True); jobs[0].result()")
    project.write("below.py", script + "batch.python(str, [jobs[0], jobs[1]]); batch.run()")
    install("1.0")
    project.python("x.py")
    install("2.0", "class Renamed: pass")
    for name in ("here.py", "below.py"):
        told = " ".join(project.python(name, status=1).stderr.split())
        assert 'the stored result of job "make/0" cannot be loaded (AttributeError' in told
        assert "fine-gauge was 1.0 and is now 2.0; make it anew with run(force='make/0')" in told
