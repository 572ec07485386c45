"""Stores a project as this version leaves it: `python store.py` writes stored/VERSION.tar.gz.

It is run once for each release that changes a format, and an archive is never written again. Use
an environment in a temporary folder, as the journal names the interpreter.
"""

import contextlib
import os
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import batchyard
from support import Project, wait_for
from testbeds.slurm import Slurm

FILES = {
    "data/words.txt": "one two\nthree\n",
    "bin/shout": "tr a-z A-Z\n",
    "rows.csv": "sample,n\na,1\nb,2\n",
    "helpers.py": "FACTOR = 3\n\ndef scaled(n):\n    return FACTOR * n\n",
    "finished.py": """
        from batchyard import Batch, File, Temp
        from helpers import scaled

        batch = Batch("finished", env={"LC_ALL": "C"})
        loud = batch.shell(
            'sh bin/shout < "$text" > "$out"; echo "$note"',
            name="loud",
            inputs={"text": "data/words.txt"},
            outputs={"out": Temp("loud.txt")},
            params={"note": "said in an earlier release"},
            files=["bin/"],
            setup="true",
        )
        split = batch.shell(
            'split -l 1 "$text" "$parts/"; cp "$text" "$pair"; wc -l < "$text" > "$pair.n"',
            inputs={"text": loud["out"]},
            outputs={"parts": "results/parts/", "pair": File("results/all", suffixes=["", ".n"])},
        )
        batch.save(split["pair"], "copies/")
        size = batch.python(lambda text: scaled(len(text.read_text())), inputs={"text": loud["out"]})
        large = batch.python(bytes, 100_000, name="large")
        batch.shell("echo broken >&2; exit 3", name="broken", allow_failure=True)
        batch.run()
        print(size.result(), len(large.result()))
    """,
    "cleaned.yaml": """
        name: cleaned
        jobs:
          first:
            each: rows.csv
            outputs: {out: {temp: n.txt}}
            run: echo "$n" > "$out"
          all:
            inputs: {parts: {all: first.out}}
            outputs: {out: results/sum.txt}
            run: cat "${parts[@]}" > "$out"
    """,
    "left.py": """
        import sys
        from batchyard import Batch

        batch = Batch(sys.argv[1])
        script = 'echo "$n" >> "$LEDGER"; until [ -e "$GATES/$gate" ]; do sleep 0.1; done; echo "$n" > "$out"'
        for n in range(2):
            outputs = {"out": f"{batch.name}/{n}.txt"}
            batch.shell(script, params={"n": n, "gate": batch.name}, outputs=outputs)
        batch.run()
    """,
}
LEFT = {
    "local": [],
    "slurm": ["--on=slurm"],
    "pulled": ["--on=slurm", "--workers=1", "--set=worker_idle=1", "--set=worker_cpu=2"],
}
"""Batches whose driver was killed, and whose jobs then finished."""


def fill(project, slurm):
    for name, text in FILES.items():
        project.write(name, text)
    project.cli("run", "finished.py")
    project.cli("run", "cleaned.yaml")
    project.cli("clean", "--batch=cleaned", "--yes")
    for name, flags in LEFT.items():
        begun = len(project.ledger())
        driver = project.start("run", "left.py", "-j2", *flags, "--", name)
        project.wait_for_ledger(begun + 2)
        driver.kill()
        driver.wait()
        project.open_gate(name)
        wait_for(lambda: not project.processes() and not slurm.run("squeue", "--noheader"))


def main():
    archive = Path(__file__).with_name("stored") / f"{batchyard.__version__}.tar.gz"
    with tempfile.TemporaryDirectory() as folder, Slurm() as slurm:
        os.environ["SLURM_CONF"] = str(slurm.conf)
        os.mkdir(f"{folder}/project")
        with contextlib.closing(Project(f"{folder}/project")) as project:
            fill(project, slurm)
        with tarfile.open(archive, "x:gz") as tar:
            tar.add(project.folder, ".", filter=lambda f: None if "pycache" in f.name else f)


if __name__ == "__main__":
    main()
