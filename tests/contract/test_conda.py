"""Conda environments on every back end."""

import pytest

from batchyard import Batch
from batchyard.driver.software import software
from support import ran
from testbeds.conda import HERE, OTHER, PLACEHOLDER, write_wheel
from testbeds.containers import Containers

pytestmark = pytest.mark.slow


def only(*targets):
    marks = {t: pytest.mark.xdist_group(t.partition("_")[0]) for t in targets}
    chosen = [pytest.param(f"{t}_target", id=t, marks=mark) for t, mark in marks.items()]
    return pytest.mark.parametrize("site", chosen, indirect=True)


@only("local", "slurm", "gcp")
def test_two_versions_of_a_real_tool_run_side_by_side(site, conda_forge):
    def run(**where):
        batch = Batch("tools", **site.equipped)
        for version in ("1.7.1", "1.8.1"):
            outputs = {"out": version}
            batch.shell('jq --version > "$out"', conda=f"jq={version}", outputs=outputs)
        return ran(batch.run(**where))

    assert len(run()) == 2
    assert (site.read("1.7.1"), site.read("1.8.1")) == ("jq-1.7.1\n", "jq-1.8.1\n")
    assert not run(on="local")


@only("aws")
def test_one_machine_finishes_a_foreign_build_and_the_others_get_that(site, channels, monkeypatch):
    files = {
        "bin/.tool-post-link.sh": 'echo linked >> "$LEDGER"; echo "$PREFIX" > "$PREFIX/linked"',
        "text": f"{PLACEHOLDER}\n",
        "binary": f"{PLACEHOLDER}\0end",
    }
    channels.add("tool", "1", files=files)
    monkeypatch.setattr(software, "this_platform", lambda *_: OTHER)
    batch = Batch("foreign", conda="tool", settings={"platform": HERE})
    script = """
        cd "$CONDA_PREFIX"
        [ "$(cat linked)" = "$PWD" ]; [ "$(cat text)" = "$PWD" ]
        [ "$(tr -d '\\000' < binary)" = "${PWD}end" ]
        tool > "$out"
    """
    for name in "ab":
        batch.shell(script, outputs={"out": name})
    batch.run()
    assert (site.read("a"), site.read("b"), site.ledger()) == ("tool 1\n", "tool 1\n", ["linked"])
    assert len(channels.downloads()) == 1


@only("aws")
def test_a_python_job_runs_in_an_environment_that_has_travelled(site, conda_forge):
    def look():
        import ssl
        import sys

        import greeter

        return sys.prefix, ssl.get_default_verify_paths().openssl_cafile, greeter.VERSION

    write_wheel(site / "wheels", 1)
    site.write("requirements.txt", "--no-index\n--find-links wheels\ngreeter")
    batch = Batch("travelled", conda="six=1.17", requirements="requirements.txt", **site.equipped)
    job = batch.python(look)
    batch.run()
    prefix, compiled_in, version = job.result()
    assert "/batchyard-envs-" in prefix and compiled_in.startswith(prefix) and version == 1


@only("slurm")
def test_the_driver_fetches_an_image_for_apptainer(site, channels, monkeypatch):
    channels.add("tool", "1")
    with Containers(["apptainer"]) as bed:
        for name, text in bed.env.items():
            monkeypatch.setenv(name, text)
        # What a node could pull would not come from our registry, which speaks only HTTP.
        settings = bed.settings("apptainer") | {"setup": "unset APPTAINER_NOHTTPS"}
        batch = Batch("boxed", image=bed.image("busybox"), conda="tool", settings=settings)
        for name in "ab":
            batch.shell('(tool; echo $IMAGE) > "$out"', outputs={"out": name})
        batch.run()
    assert site.read("a") == site.read("b") == "tool 1\nbusybox\n"
