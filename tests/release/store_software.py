"""Stores a project with a store and a lock file, in stored_software/VERSION.tar.gz.

It is run by `pytest tests/release/store_software.py`. As with `store.py`, use an environment in a
temporary folder, and never write an archive again.
"""

import shutil
import tarfile
from pathlib import Path

import batchyard
from testbeds.conda import write_wheel

FILES = {
    "batchyard.toml": 'store = "store"\n',
    "words.txt": "one two\n",
    "environment.yml": "channels: [./lab, nodefaults]\ndependencies: [tool]\n",
    "requirements.txt": "--no-index\n--find-links wheels\ngreeter\n",
    "b.yaml": """
        defaults: {store: true}
        jobs:
          index:
            conda: environment.yml
            inputs: {text: words.txt}
            outputs: {out: index/}
            run: tool > "$out/made-by"; cp "$text" "$out"; echo said in an earlier release
          greet:
            requirements: requirements.txt
            outputs: {out: greeting.txt}
            run: greet > "$out"
    """,
}


def test_store(channels, project):
    for name, text in FILES.items():
        project.write(name, text)
    channels.add("tool", "1.0", channel=project / "lab")
    write_wheel(project / "wheels", 1)
    project.cli("lock", "b.yaml")
    project.cli("run", "b.yaml")
    # Newer versions, which the lock file must keep out.
    channels.add("tool", "2.0", channel=project / "lab")
    write_wheel(project / "wheels", 2)
    shutil.rmtree(project / ".batchyard/b/work/packages")
    archive = Path(__file__).with_name("stored_software") / f"{batchyard.__version__}.tar.gz"
    with tarfile.open(archive, "x:gz") as tar:
        tar.add(project.folder, ".")
