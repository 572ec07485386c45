"""A workdir in a bucket: stage in, run, stage out."""

import hashlib
import json
import os
import shutil
import signal

import pytest

from batchyard import Batch, InvalidInput, Temp
from batchyard.runtime import protocol
from batchyard.runtime.base.errors import CallFailed
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.transfer.checkpoints import Checkpoint
from batchyard.runtime.transfer.transfers import Transfers
from batchyard.storage.contents import Contents
from batchyard.storage.moving import Mover, Partials
from batchyard.storage.publishing import NotWhole, Publisher
from batchyard.storage.remote import Remote
from batchyard.storage.remote_publishing import Delivery, RemotePublisher
from support import Project, ran, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets")]


def use(project, bucket, more=""):
    target = f'[targets.far]\nbackend = "local"\nworkdir = "{bucket / "work"}"\n{more}'
    project.write("batchyard.toml", target)


def stored(bucket, part):
    return sorted(key.rpartition("/")[2] for key in bucket.keys("work/") if f"/{part}/" in key)


def pipeline(bucket, ending=""):
    batch = Batch("staged")
    split = batch.shell(
        """echo said; echo a > "$parts/a"; echo b > "$parts/b"; echo here > "$here"
        printf '#!/bin/sh\\ntr a-z A-Z\\n' > "$tool"; chmod +x "$tool"
        """,
        name="split",
        outputs={"parts": Temp("parts/"), "tool": Temp("tool"), "here": "here.txt"},
    )
    batch.shell(
        f'cat "$parts"/* | "$tool" > "$out"{ending}',
        name="join",
        inputs={"parts": split["parts"], "tool": split["tool"]},
        outputs={"out": bucket / "results/all"},
    )
    return batch, split


def test_temps_and_logs_go_to_the_workdir_and_outputs_are_copied_from_there(project, bucket):
    use(project, bucket)
    batch, split = pipeline(bucket)
    batch.run(on="far")
    assert (bucket.read("results/all"), project.read("here.txt")) == ("A\nB\n", "here\n")
    assert (stored(bucket, "temp"), stored(bucket, "attempts")) == (["a", "b", "tool"], ["stdout"])
    assert not bucket.relay.count("upload", "results")
    assert not (project / ".batchyard/staged/work/temp").exists()
    assert os.fspath(split["tool"]).startswith(bucket / "work/staged-")
    for part in split["parts"].files():
        batch.shell('cp "$a" "$out"', inputs={"a": part}, outputs={"out": f"copies/{part.name}"})
    batch.run(on="far")
    assert project.read("copies/b") == "b\n"


def test_reuse_holds_across_workdirs(project, s3):
    use(project, s3)
    pipeline(s3)[0].run(on="far")
    assert not ran(pipeline(s3)[0].run())
    assert ran(pipeline(s3, "; true")[0].run()) == {"join"}
    assert ran(pipeline(s3, "; true")[0].run(force="split")) == {"split"}
    assert not ran(pipeline(s3, "; true")[0].run(on="far"))
    assert ran(pipeline(s3, "; true")[0].run(on="far", force="split")) == {"split"}
    s3.delete(next(key for key in s3.keys("work/") if key.endswith("parts/a")))
    assert ran(pipeline(s3, "; true")[0].run(on="far")) == {"split"}


def test_a_workdir_that_is_not_there_is_refused(project, s3):
    project.write("batchyard.toml", '[targets.local]\nworkdir = "s3://no-such-bucket/work"')
    with pytest.raises(InvalidInput, match=r'workdir .* there is no bucket "s3://no-such-bucket"'):
        pipeline(s3)[0].run()


def test_an_upload_that_is_refused_fails_the_job_and_keeps_its_files(project, s3):
    use(project, s3)
    s3.relay.on("upload", s3.denial)
    batch, split = pipeline(s3)
    batch.run(on="far", check=False)
    assert split.reason == "setup"
    assert "its outputs could not be uploaded" in split._report.failure.message
    assert list(project.folder.glob(".batchyard/staged/work/attempts/*/*/*/outputs/tool"))


RESUMED = f"""
from batchyard import Batch
batch = Batch("resumed")
batch.shell(
    '''cd "$BATCHYARD_CHECKPOINT"
    if [ -e steps ]; then cp steps "$out"; exit; fi
    trap 'echo stopped >> steps; exit 1' TERM
    echo first > steps; echo ran >> "$LEDGER"; {Project.WAIT}''',
    name="job", outputs={{"out": "steps"}}, checkpoint=True,
)
batch.run(on="far")
"""


def test_a_checkpoint_is_synced_on_sigterm(project, bucket):
    use(project, bucket)
    project.write("x.py", RESUMED)
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    os.kill(project.workers().pop(), signal.SIGTERM)
    project.finish(driver)
    assert project.read("steps") == "first\nstopped\n"
    assert not stored(bucket, "checkpoints")


def test_a_checkpoint_is_synced_at_an_interval(project, s3):
    use(project, s3, 'checkpoint_interval = "50ms"\ngrace = "1ms"')
    project.write("x.py", RESUMED)
    driver = project.start("run", "x.py")
    wait_for(lambda: "first\n" in s3.contents().values() and len(stored(s3, "checkpoints")) == 2)
    wait_for(lambda: "index.json" in stored(s3, "checkpoints"))
    os.kill(project.workers().pop(), signal.SIGKILL)
    project.finish(driver)
    assert project.read("steps") == "first\n"


def test_a_sync_that_is_cut_short_leaves_the_one_before(s3, tmp_path):
    def restored(name):
        checkpoint = Checkpoint(s3 / "c", str(tmp_path / name))
        checkpoint.restore(transfers)
        return checkpoint, {path.name: path.read_text() for path in (tmp_path / name).iterdir()}

    transfers = Transfers(FileSystems({}))
    checkpoint, _ = restored("a")
    for name in ("weights", "step"):
        (tmp_path / "a" / name).write_text(f"{name} 1")
    checkpoint.sync(transfers)
    s3.relay.reset()
    checkpoint.sync(transfers)
    assert not s3.relay.requests
    for name in ("weights", "step"):
        (tmp_path / "a" / name).write_text(f"{name} two")
    s3.relay.on("upload", s3.denial, "index.json", times=1)
    with pytest.raises(CallFailed):
        checkpoint.sync(transfers)
    assert restored("b")[1] == {"weights": "weights 1", "step": "step 1"}
    checkpoint.sync(transfers)
    assert restored("c")[1] == {"weights": "weights two", "step": "step two"}
    assert len(s3.keys()) == 3


ALONE = """
import json, sys
from batchyard.runtime.attempt.runner import Runner
from batchyard.runtime.attempt.folders import Folders
runner = Runner(Folders(sys.argv[1]), 1000, 0, 1, 1, {})
runner.queue.append(json.loads(sys.argv[2]))
runner.start_what_fits()
while runner.running:
    runner.turn(1)
print(json.dumps(runner.reports[-1]))
"""


def test_an_attempt_needs_no_disk_in_common_with_its_driver(project, s3, tmp_path):
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()

    s3.put("by-content/1/in.txt", "input\n")
    s3.put("by-content/2/say.sh", "echo said")
    attempt = {
        "format": protocol.FORMAT,
        "key": "run-1",
        "job": "far",
        "cpu": 1000,
        "folder": str(tmp_path / "node/attempt"),
        "script": 'sh scripts/say.sh; cp "$a" "$out/copy"',
        "inputs": {"a": s3 / "by-content/1/in.txt"},
        "reads": [(s3 / "by-content/1/in.txt", "", digest("input\n"))],
        "files": [(s3 / "by-content/2/say.sh", "scripts/say.sh", digest("echo said"))],
        "outputs": {"out": "result"},
        "makes": [("result", True, False)],
        "staging": {"outputs": [s3 / "private/result"], "logs": s3 / "logs"},
    }
    outcome = json.loads(project.python("-c", ALONE, tmp_path / "node", json.dumps(attempt)).stdout)
    shutil.rmtree(tmp_path / "node")
    assert s3.read("logs/stdout") == "said\n"

    def absolute(path):
        return str(project / path)

    contents, transfers = Contents(absolute, {}), Transfers(FileSystems({}))
    remote = Remote(transfers, *contents.records, {})
    local = Publisher(absolute, contents, Mover(Partials(str(tmp_path / "partials"))), print)
    publisher = RemotePublisher(remote, transfers, local, print)
    delivery = Delivery("result", absolute("result") + "/", outcome["outputs"][0])
    for _ in range(2):
        publisher.publish([delivery], outcome["stamps"], verify=True)
    assert (os.listdir(project.folder), project.read("result/copy")) == (["result"], "input\n")
    shutil.rmtree(project / "result")
    s3.put("private/result/copy", "other")
    with pytest.raises(NotWhole):
        publisher.publish([delivery], outcome["stamps"], verify=True)
