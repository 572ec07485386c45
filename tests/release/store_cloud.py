"""Stores a project and its bucket as this version leaves them, in stored_cloud/SCHEME/VERSION.tar.gz.

It needs the fake clouds, so it is run by `pytest tests/release/store_cloud.py`. As with `store.py`, use
an environment in a temporary folder, and never write an archive again.
"""

import json
import shutil
import tarfile
from base64 import b64encode
from pathlib import Path

import batchyard
from support import wait_for

FILES = {
    "words.txt": "one two\n",
    "finished.yaml": """
        name: finished
        jobs:
          loud:
            inputs: {text: words.txt}
            outputs: {out: {temp: loud.txt}}
            run: tr a-z A-Z < "$text" > "$out"; echo said in an earlier release
          copy:
            inputs: {text: {from: loud.out}}
            outputs: {here: here.txt, there: "BUCKET/there.txt"}
            run: cp "$text" "$here"; cp "$text" "$there"
    """,
    "left.yaml": """
        name: left
        jobs:
          late:
            outputs: {out: late.txt}
            run: echo >> "$LEDGER"; until [ -e "$GATES/open" ]; do sleep 1; done; echo late > "$out"
    """,
}


def test_store_aws(aws, s3, project):
    bucket = s3.another("stored")
    aws.configure(workdir=bucket / "work")
    store(project, bucket, lambda: len(aws.batch.with_status("SUCCEEDED")))


def test_store_google(gcp, gcs, project):
    bucket = gcs.another("stored")
    target = gcp.target(workdir=bucket / "work")
    project.write("batchyard.toml", f'default = "gcp"\n[targets.gcp]\n{target}\n')
    store(project, bucket, lambda: [job.wait() for job in gcp.jobs.values()].count("SUCCEEDED"))


def store(project, bucket, count_succeeded):
    for name, text in FILES.items():
        project.write(name, text.replace("BUCKET", bucket.url))
    project.cli("run", "finished.yaml")
    driver = project.start("run", "left.yaml")
    project.wait_for_ledger(1)
    driver.kill()
    driver.wait()
    project.open_gate()
    wait_for(lambda: count_succeeded() == 3)
    # The runtime is code, of which each version uploads its own.
    keys = [key for key in bucket.keys("") if "/runtime/" not in key]
    objects = {key: b64encode(bucket.get(key)).decode() for key in keys}
    project.write("objects.json", json.dumps(objects))
    folder = Path(__file__).with_name("stored_cloud") / bucket.SCHEME
    with tarfile.open(folder / f"{batchyard.__version__}.tar.gz", "x:gz") as tar:
        tar.add(project.folder, ".")
    # While the original stands, what is unpacked is a copy, and leaves the bucket's files alone.
    shutil.rmtree(project / ".batchyard")
