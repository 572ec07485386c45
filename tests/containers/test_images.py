"""Shell jobs in real containers."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import threading
from http.client import HTTPConnection
from pathlib import Path

import pytest

from batchyard import Batch, File
from batchyard.runtime.process.trees import Table
from support import Project, needs, ran, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]

ODD = ["a;b", 'it\'s "q",.txt', "$(id)", "größe 2"]
HOG = "dd if=/dev/zero of=/dev/null bs=100M"


def messages(run):
    return {job.name: run._reports[job._index].failure.message for job in run.jobs if job.reason}


def test_a_job_sees_its_own_files_and_no_others(batch_in, project, engine, monkeypatch):
    monkeypatch.setenv("OF_THE_DRIVER", "leaked")
    outside = project.folder.parent / "outside"
    outside.mkdir()
    for name in ("linked", "deep", "bystander"):
        (outside / name).write_text(name + "\n")
    for name in (*ODD, "neighbour", "ref.fa", "ref.fai", "folder/plain"):
        project.write(f"in/{name}", name + "\n")
    (project / "in/link").symlink_to(outside / "linked")
    (project / "in/folder/inner").symlink_to("../../../outside/deep")
    project.write("tool.sh", "echo tool")

    def build():
        batch = batch_in(engine, env={"GREETING": "it's\n$here"})
        batch.shell(
            """
            exec > "$out"
            cat "$link" "$folder/inner" "$ref.fai"
            while IFS= read -r file; do cat "$file"; done < "$odd_file"
            for file in "$link" "$folder/plain" "$folder/inner" "$folder/new"; do
                (echo spoilt >> "$file") 2>/dev/null && echo "wrote $file"
            done
            for file in "${link%/*}/neighbour" "$outside/bystander" "$root/.batchyard/boxed/lock"; do
                [ ! -e "$file" ] || echo "saw $file"
            done
            sh tool.sh; echo "$IMAGE $GREETING ${OF_THE_DRIVER-}$(id -u)"
            touch "$HOME/x" /tmp/x "$made/x" "$BATCHYARD_CHECKPOINT/x"
            """,
            inputs={
                "link": "in/link",
                "folder": "in/folder/",
                "ref": File("in/ref", suffixes=[".fa", ".fai"]),
                "odd": [f"in/{name}" for name in ODD],
            },
            params={"outside": outside, "root": project.folder},
            outputs={"out": "out", "made": "made/"},
            files=["tool.sh"],
            checkpoint=True,
        )
        return batch

    assert len(ran(build().run())) == 1
    expected = ["linked", "deep", "ref.fai", *ODD, "tool", "busybox it's", f"$here {os.getuid()}"]
    assert project.read("out").splitlines() == expected
    assert (project / "made/x").stat().st_uid == os.getuid()
    assert build().run().counts == {"reused": 1}


def test_each_failure_in_a_container_has_its_reason(batch_in, bed, engine):
    batch = batch_in(engine)
    jobs = [
        batch.shell("sleep 600 & exit 3", name="exit"),
        batch.shell(HOG, name="memory", memory="32MiB"),
        batch.shell("sleep 600", name="time", time="1s"),
        batch.shell("true", name="pull", image=bed.image("absent")),
        batch.python(lambda: 1, name="python"),
    ]
    said = messages(batch.run(check=False))
    assert [job.reason for job in jobs] == ["exit", "memory", "timeout", "setup", "setup"]
    assert jobs[0].exit_code == 3
    assert "32 MiB" in said["memory"]
    assert "cannot pull" in said["pull"] and "nobody has pushed that" in said["pull"]
    assert "python3" in said["python"]


def test_a_script_is_told_what_its_image_lacks(batch_in, bed):
    batch = batch_in("podman")
    batch.shell('echo "${xs[@]}"', name="array", params={"xs": [1]})
    batch.shell("declare -A x", name="bashism")
    batch.shell("samtools view", name="tool")
    batch.shell("true", name="cwd", cwd="/nowhere")
    batch.shell("true", name="setup", setup="false")
    batch.shell("exit 4", name="after setup", setup="true")
    batch.shell("true", name="shell", image=bed.image("python"))
    said = messages(batch.run(check=False))
    assert "no bash" in said["array"] and '"$xs_file"' in said["array"]
    assert "no bash, so its script ran under sh" in said["bashism"]
    assert 'has no command "samtools"' in said["tool"]
    assert '"/nowhere" is not a folder' in said["cwd"]
    assert "setup lines" in said["setup"]
    assert said["after setup"] == "exit code 4"
    assert 'has no "sh"' in said["shell"]


def test_bash_is_used_where_the_image_has_it(batch_in, project):
    batch = batch_in("podman", "bash")
    batch.shell(
        'printf "%s\\n" "${xs[@]}" "$PWD $READY" | tee >(sleep 0.3; wc -l > "$count") > "$out"',
        params={"xs": ["a b", "c"]},
        outputs={"out": "out", "count": "count"},
        cwd="/app",
        setup="READY=$UNSET-yes",
    )
    batch.shell("sleep 600 &", name="leaves a process")
    batch.run()
    assert project.read("out") == "a b\nc\n/app -yes\n"
    assert project.read("count").strip() == "3"


def test_thousands_of_inputs_are_read_only_too(batch_in, project):
    paths = [project.write(f"in/{number}", f"{number}\n") for number in range(2000)]
    project.write("in/other", "")
    batch = batch_in("podman")
    batch.shell(
        'read -r first < "$parts_file"; if rm "$first" || ls "${first%/*}/other"; then exit 1; fi;'
        'xargs cat < "$parts_file" > "$out"; ln -s "$first" "$link"',
        inputs={"parts": paths},
        outputs={"out": "out", "link": "link"},
    )
    batch.run()
    assert project.read("out").split() == list(map(str, range(2000)))
    assert project.read("link") == "0\n"


def test_cores_are_enforced(batch_in, project, engine):
    batch = batch_in(engine)
    quota = "cat /sys/fs/cgroup/cpu.max || cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us"
    script = "nproc" if engine == "apptainer" else quota
    batch.shell(f'({script}) > "$out"', outputs={"out": "out"}, cpu=0.5)
    batch.run()
    assert project.read("out").split()[0] == ("1" if engine == "apptainer" else "50000")


def test_a_script_that_exits_0_after_a_memory_kill_fails(batch_in):
    batch = batch_in("podman")
    job = batch.shell("dd if=/dev/zero of=/dev/null bs=48M count=1 & wait", memory="32MiB")
    batch.run(check=False)
    assert job.reason == "memory"


def test_a_memory_kill_is_retried_with_more(batch_in):
    batch = batch_in("podman")
    job = batch.shell("dd if=/dev/zero of=/dev/null bs=48M count=1", memory="32MiB", retries=1)
    batch.run()
    assert job.attempts == 2


@pytest.mark.parametrize("engine", ["podman", "apptainer"])
def test_an_image_is_pulled_once(batch_in, bed, engine):
    asked = bed.registry.asked
    for tag, count in (("single", 1), ("shared", 2)):
        batch = batch_in(engine)
        for number in range(count):
            batch.shell("true", params={"n": number}, image=bed.image("busybox", tag + engine))
        batch.run(parallel=3)
    assert asked[f"busybox:shared{engine}"] == asked[f"busybox:single{engine}"] > 0


def test_a_failed_pull_is_not_repeated_by_every_job_but_is_by_a_retry(batch_in, bed):
    for tag, count, retries in (("one", 1, 0), ("many", 3, 0), ("again", 1, 1)):
        batch = batch_in("podman", retries=retries)
        for number in range(count):
            batch.shell("true", params={"n": number}, image=bed.image("absent", tag))
        assert batch.run(check=False).counts == {"failed": count}
    asked = bed.registry.asked
    assert 2 * asked["absent:many"] == 2 * asked["absent:one"] == asked["absent:again"] > 0


def test_a_pull_can_be_cancelled(bed, project):
    gate = bed.registry.held["busybox:stuck"] = threading.Event()
    image = bed.image("busybox", "stuck")
    driver = project.start("map", "true", "--count=1", f"--image={image}", "--set=engine=podman")
    wait_for(lambda: bed.registry.asked["busybox:stuck"])
    driver.send_signal(signal.SIGINT)
    project.finish(driver, status=130)
    gate.set()
    wait_for(lambda: not project.processes())


def test_the_first_engine_that_works_is_used(bed, project, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{project.folder}/absent.sock")
    batch = Batch("auto", image="busybox:short-name")
    batch.shell('echo "$container" > "$out"', outputs={"out": "out"})
    refused = batch.shell("true", name="docker", settings={"engine": "docker"})
    said = messages(batch.run(check=False))
    assert project.read("out") == "podman\n"
    assert refused.reason == "setup" and "docker does not answer" in said["docker"]


def test_engine_arguments_are_there_on_request_only(batch_in, project):
    batch = batch_in("podman")
    script = 'grep CapEff /proc/self/status > "$out"'
    batch.shell(script, outputs={"out": "plain"})
    batch.shell(script, outputs={"out": "bare"}, settings={"engine_args": "--cap-add NET_ADMIN"})
    batch.run()
    plain, more = (int(project.read(name).split()[1], 16) for name in ("plain", "bare"))
    assert more - plain == 1 << 12


@needs("slirp4netns")
def test_a_port_is_published_on_request(gated, project):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"ports": f"{port}:80", "engine_args": "--network=slirp4netns"}
    script = f'echo hello > page; httpd -p 80; echo up >> "$LEDGER"; {Project.WAIT}; : > "$out"'
    gated("podman", script, settings=settings)
    driver = project.start("run", "x.py")
    project.wait_for_ledger(1)
    with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/page")
        assert connection.getresponse().read() == b"hello\n"
    project.open_gate()
    project.finish(driver)


@needs("setpriv")
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_outputs_belong_to_the_user_when_the_engine_is_root(bed, project):
    # The capability stands in for the docker group, and for a Python that all may read.
    capability = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    as_user = ["setpriv", "--reuid=4321", "--regid=4321", "--clear-groups", *capability]
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 4321, 4321)
        program = f"""if True:
            import os, batchyard
            os.chdir({folder!r})
            batch = batchyard.Batch("user", settings={bed.settings("docker")!r})
            batch.shell('id -u > "$out/id"', outputs={{"out": "out/"}}, image={bed.image("busybox")!r})
            batch.run()
        """
        project.cli(sys.executable, "-B", "-c", program, command=as_user)
        made = Path(folder, "out/id")
        assert (made.stat().st_uid, made.stat().st_gid, made.read_text()) == (4321, 4321, "4321\n")


def test_a_container_outlives_its_driver_and_runs_once(gated, project):
    gated("podman", f'echo start >> "$LEDGER"; {Project.WAIT}; echo done > "$out"')
    first = project.start("run", "x.py")
    project.wait_for_ledger(1)
    first.kill()
    second = project.start("run", "x.py")
    wait_for(lambda: f"process {second.pid}" in project.cli("status").stdout)
    project.open_gate()
    project.finish(second)
    assert (project.ledger(), project.read("out")) == (["start"], "done\n")


STUBBORN = """
(trap '' TERM; echo started >> "$LEDGER"; exec sleep 600) &
trap 'echo terminated >> "$LEDGER"' TERM; echo started >> "$LEDGER"
while :; do wait || :; done
"""


def test_cancelling_sends_term_then_kill_and_leaves_nothing(gated, project, engine):
    project.write("batchyard.toml", '[targets.local]\ngrace = "1s"\n')
    gated(engine, STUBBORN, env={"LEDGER_OF": str(project.folder)})
    driver = project.start("run", "x.py")
    project.wait_for_ledger(2)
    inside = Table().marked(f"LEDGER_OF={project.folder}")
    driver.send_signal(signal.SIGINT)
    project.finish(driver, status=130)
    assert project.counts() == {"started": 2, "terminated": 1}
    assert inside and not Table().marked(f"LEDGER_OF={project.folder}")


@pytest.mark.parametrize(
    ("engine", "victims"), [("podman", "worker"), ("docker", "all"), ("apptainer", "all")]
)
def test_no_container_survives_a_killed_worker(gated, project, engine, victims):
    gated(engine, STUBBORN, env={"LEDGER_OF": str(project.folder)})
    driver = project.start("run", "x.py")
    project.wait_for_ledger(2)
    driver.kill()
    for pid in project.workers() if victims == "worker" else project.processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    # With no driver at all.
    wait_for(lambda: not Table().marked(f"LEDGER_OF={project.folder}"))
    project.cli("cancel")
    assert not project.processes()


def test_leftovers_umask_and_stage_in_are_as_outside_a_container(batch_in, project, engine, capsys):
    project.write("in/x", "a\n")
    batch = batch_in(engine)
    script = 'touch "$i.idx"; cp "$i" "$o"; (sleep 2; echo b >> "$o") >/dev/null 2>&1 &'
    batch.shell(script, inputs={"i": "in/x"}, outputs={"o": "o"}, stage_in="link")
    batch.shell('touch "$o"; sleep 600 &', name="server", outputs={"o": "p"})
    before = os.umask(0o007)
    try:
        batch.run(quiet=True)
    finally:
        os.umask(before)
    assert (project.read("o"), os.listdir("in")) == ("a\nb\n", ["x"])
    assert os.stat("p").st_mode & 0o777 == 0o660
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith('warning: job "server": it left sleep running')


def test_stage_in_links_more_inputs_than_can_be_bound(batch_in, project):
    paths = [project.write(f"in/{n}", "a\n") for n in range(250)]
    batch = batch_in("podman", stage_in="link")
    script = 'cat "$(dirname "$(head -1 "$i_file")")"/* | wc -l > "$o"'
    batch.shell(script, inputs={"i": paths}, outputs={"o": "o"})
    batch.run()
    assert project.read("o") == "250\n"
