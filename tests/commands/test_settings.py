"""Targets: where their settings come from, what wins, and what `doctor` says."""

import json
import os
import sys

import pytest
from msgspec import Struct

from batchyard import Batch, InvalidInput, backends
from batchyard.api import session
from batchyard.api.targets import target_finder
from batchyard.backends.local.backend import LocalBackend


class FarSettings(Struct, frozen=True):
    queue: str
    account: str = ""
    slots: int = 1
    extra: tuple[str, ...] = ()
    tags: dict[str, str] = {}


class FarBackend(LocalBackend):
    Settings = FarSettings


@pytest.fixture
def find(project, monkeypatch):
    """Finds a target under some `--set` flags, with a back end "far" beside the real ones."""
    monkeypatch.setitem(sys.modules, "far_backend", sys.modules[__name__])
    monkeypatch.setitem(backends._BUILT_IN, "far", "far_backend:FarBackend")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project / "home"))

    def find(*flags, on=None, name="", root=""):
        monkeypatch.setattr(session, "current", session.Session(settings=flags))
        return target_finder(str(project / root), on)(name)

    return find


USERS = "home/batchyard/batchyard.toml"


def test_a_flag_beats_the_environment_beats_the_project_beats_the_user(project, find, monkeypatch):
    assert find().name == "local"
    project.write(
        USERS, 'default="t"\n[targets.t]\nbackend="far"\nqueue="user"\nslots=2\ntags={a="1",b="1"}'
    )
    assert (find().backend, find().settings["queue"]) == ("far", "user")
    project.write("batchyard.toml", '[targets.t]\nqueue = "project"\ntags.b = "2"')
    assert find().settings == {"queue": "project", "slots": 2, "tags": {"a": "1", "b": "2"}}
    monkeypatch.setenv("BATCHYARD_T_QUEUE", "environment")
    assert find().settings["queue"] == "environment"
    assert find("queue=flag").settings["queue"] == "flag"
    monkeypatch.setenv("BATCHYARD_ON", "local")
    assert (find().name, find(on="t").name) == ("local", "t")


def test_set_is_for_the_runs_own_target_alone(find):
    assert find("queue=q", on="far", name="local").settings == {}
    assert find("queue=q", on="far", name="far").settings == {"queue": "q"}


def test_another_back_end_inherits_nothing_from_the_users_target(project, find):
    project.write(USERS, '[targets.t]\nbackend = "far"\nqueue = "q"')
    project.write("batchyard.toml", '[targets.t]\nbackend = "local"')
    assert find(on="t").settings == {}


def test_the_file_above_the_batch_counts_unless_it_is_a_strangers(project, find):
    path = project.write("batchyard.toml", "[targets.local]\ncpu = 1")
    (project / "deep").mkdir()
    assert find(root="deep").settings == {"cpu": 1}
    if os.getuid() == 0:
        os.chown(path, 12345, 12345)
        assert find(root="deep").settings == {}


def test_values_take_the_type_of_their_setting_and_text_stays_text(project, find):
    project.write("batchyard.toml", "[targets.far]\naccount = 123\nqueue = 1.10")
    parse = FarBackend.parse_settings
    assert parse(find(on="far").settings) == FarSettings("1.10", "123")
    flags = ("account=007", "queue=[x]", "slots=3", 'extra=["-a", "-b"]', "tags.k=no")
    expected = FarSettings("[x]", "007", 3, ("-a", "-b"), {"k": "no"})
    assert parse(find(*flags, on="far").settings) == expected
    assert parse(find("extra=-a", on="far").settings).extra == ("-a",)


def test_a_targets_defaults_serve_jobs_that_set_none(project, find):
    project.write(
        "batchyard.toml", "[targets.local.defaults]\ntime = 01:30:00\nenv = {A = 1.10, B = 'b'}"
    )
    batch = Batch("b")
    batch.shell('echo $A $B >> "$LEDGER"', env={"B": "own"})
    batch.run(quiet=True)
    assert project.ledger() == ["1.10 own"]
    assert find().defaults["time"] == "01:30:00"


WRONG = {
    'default = "clustr"\n[targets.cluster]': 'line 1: there is no target "clustr"; did you mean',
    'default = "t"\n[targets.t]\ncpu = 1': 'line 3: target "t" needs a backend',
    '[targets.local]\nbackend = "locl"': 'line 2: there is no back end "locl"; did you mean',
    "[targets.local]\n\ngarce = 1": 'line 3: target "local": local has no setting "garce"; did',
    '[targets.local]\ntime = "1h"': 'a default for its jobs is "defaults.time"',
    '[targets.local]\nmemory = "lots"': 'line 2: target "local": memory: ',
    "[targets.local]\ncpu = [1]": 'line 2: target "local": cpu: Expected',
    '[targets.local.defaults]\nmemroy = "1G"': 'line 2: target "local": there is no option',
    "[target.local]": 'line 1: unknown key "target"; did you mean "targets"?',
    "[targets.local]\nmemory = 4GiB": "line 2: not valid TOML",
    "[targets.local]\ncpu = 1\ncpu = 2\n": "line 3: not valid TOML: this is already set above",
    'default = "far"': "missing required field `queue`",
    "a" + ".a" * 50_000 + " = 1": "nested too deeply",
    "a = " + "[" * 50_000: "nested too deeply",
    '[targets.t]\nbackend = "slurm"\ndefault = "t"': "line 3: default chooses the target only",
    '[targets.t.defaults]\ntime = "1h"\ndefault = "t"': "move it above the first [table]",
    '[targets.local]\nengine = "singularity"': 'is not one of "auto", "docker", "podman"',
}


@pytest.mark.parametrize("text", WRONG, ids=WRONG.values())
def test_a_wrong_setting_is_refused_with_its_place(project, find, text):
    project.write("batchyard.toml", text)
    with pytest.raises(InvalidInput) as refusal:
        find()
    assert WRONG[text] in str(refusal.value)


@pytest.mark.slow
def test_doctor_says_where_each_setting_came_from(project):
    project.write(
        "batchyard.toml", 'default = "t"\n[targets.t]\nbackend = "local"\ndefaults.time = "1h"'
    )
    done = project.cli("doctor", "--set", "cpu=1", "--json", env={"BATCHYARD_T_GRACE": "1s"})
    report = json.loads(done.stdout)
    assert {row["name"]: row["origin"] for row in report["settings"]}.items() >= {
        "target": "batchyard.toml, line 1",
        "cpu": "--set",
        "grace": "BATCHYARD_T_GRACE",
        "memory": "default",
        "defaults.time": "batchyard.toml, line 4",
    }.items()
    assert "FAILED  bash is not" in project.cli("doctor", env={"PATH": "/none"}, status=1).stdout
    assert "--set: " in project.cli("doctor", "--set", "cpus=1", status=2).stderr
    assert not (project / ".batchyard").exists()


@pytest.mark.slow
def test_set_reaches_a_scripts_run(project):
    project.write(
        "x.py", "from batchyard import *\nb = Batch('x')\nb.shell('echo $A >> $LEDGER')\nb.run()"
    )
    project.cli("run", "x.py", "--set", "defaults.env.A=007")
    assert project.ledger() == ["007"]


@pytest.mark.slow
def test_without_a_file_no_reader_is_imported(project):
    script = (
        "import sys, batchyard; batchyard.Batch('b').run(dry_run=True);"
        "print({'tomllib', 'platformdirs', 'ruamel', 'openpyxl'} & set(sys.modules))"
    )
    assert project.python("-c", script).stdout == "set()\n"


@pytest.mark.slow
def test_bash_completes_commands_flags_and_targets(project):
    project.write("batchyard.toml", '[targets.laptop]\nbackend = "local"')
    script = """
        eval "$(_BATCHYARD_COMPLETE=bash_source batchyard)"
        complete_last() {
            COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMPREPLY=()
            _batchyard_completion batchyard; echo "${COMPREPLY[*]}"
        }
        complete_last batchyard doc
        complete_last batchyard map --mem
        complete_last batchyard run --on l
    """
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    done = project.cli("-c", script, command=["bash"], env={"PATH": path})
    assert done.stdout.splitlines() == ["doctor", "--memory", "laptop local"]


def test_a_target_and_a_flag_override_the_options_of_matching_jobs(project):
    project.write(
        "batchyard.toml",
        """
        [targets.local.jobs."align"]
        memory = "20MiB"
        env.B = "site"
        [targets.local.jobs."*/b"]
        memory = "30MiB"
        [targets.local.jobs."of-another-batch"]
        cpu = 64
        """,
    )
    project.write(
        "b.yaml",
        """
        defaults: {memory: 10MiB, env: {A: own, B: own}, cache: false}
        jobs:
          align:
            each: {grid: {s: [a, b]}}
            run: &say echo $BATCHYARD_JOB $BATCHYARD_MEMORY_MIB $A $B >> "$LEDGER"
          v1.2: {run: *say}
        """,
    )
    project.cli("run", "b.yaml")
    expected = ["align/a 20 own site", "align/b 30 own site", "v1.2 10 own own"]
    assert sorted(project.ledger()) == expected
    flags = ("--set", "jobs.align.memory=40MiB", "--set", 'jobs."v1.2".env.A=flag')
    project.cli("run", "b.yaml", *flags)
    expected = ["align/a 40 own site", "align/b 40 own site", "v1.2 10 flag own"]
    assert sorted(project.ledger()[3:]) == expected
    for flag, cause in {
        "jobs.aling.cpu=1": '"aling" matches no job; did you mean "align"',
        "jobs.align.threads=1": 'jobs.align: there is no option "threads"; did you mean "cpu"',
        "jobs.memory=1G": "write jobs.PATTERN.OPTION",
    }.items():
        assert cause in project.cli("run", "b.yaml", "--set", flag, status=2).stderr
