"""What a plain start must not load, as every run would pay for it."""

import sys

import pytest

EXTRAS = (
    *("boto3", "botocore", "tomlkit", "rattler", "uv", "google", "kubernetes", "paramiko"),
    *("openpyxl", "numpy", "pandas"),
)
OURS = ("environments", "store", "fleet", "infra", "hail", "gbatch", "driver.storing")
PLAIN_BACKENDS = {"base", "abilities", "local"}
MAIN = """
import atexit, sys
atexit.register(lambda: open("loaded", "w").write(" ".join(sys.modules)))
from batchyard.cli import main
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["--help", "run b.py", "run b.yaml"])
def test_help_and_a_plain_local_run_load_nothing_of_the_extras(project, arguments):
    project.write("batchyard.toml", '# Zürich\n[targets.laptop]\nbackend = "local"')
    project.write("b.yaml", "jobs:\n  a:\n    run: echo a >> $LEDGER\n")
    project.write(
        "b.py",
        "from batchyard import Batch\nb = Batch('b')\nb.python(abs, 1)\n"
        "b.shell('echo a >> $LEDGER; date > $o', outputs={'o': 'o'})\nb.run()",
    )
    project.cli("-c", MAIN, *arguments.split(), command=[sys.executable])
    assert project.ledger() == ["a"] * arguments.startswith("run")
    loaded = project.read("loaded").split()
    assert "batchyard.cli" in loaded
    packages = (*EXTRAS, *(f"batchyard.{name}" for name in OURS))
    assert [
        name for name in loaded if (name + ".").startswith(tuple(p + "." for p in packages))
    ] == []
    backends = {name.split(".")[2] for name in loaded if name.startswith("batchyard.backends.")}
    assert backends <= PLAIN_BACKENDS
