"""The cluster's side of `ssh://`, and the settings, without a cluster."""

import os
import subprocess
import sys

import pytest

from batchyard.backends.slurm.backend import SlurmBackend
from batchyard.runtime.base import files
from batchyard.runtime.cluster.tree import Tree
from batchyard.runtime.filesystems import ssh_link
from batchyard.runtime.protocol import frames
from batchyard.storage.paths import normal_url


def test_the_agent_needs_only_the_modules_that_are_sent(tmp_path):
    program = ssh_link._program()
    command = [sys.executable, "-I", "-S", "-c", ssh_link._BOOT, str(len(program))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        agent.stdin.write(program + frames.packed([7, "make queue", str(tmp_path)]))
        agent.stdin.flush()
        agent.stdout.readline()
        assert frames.read(agent.stdout) == ([7, None, None], b"")
    assert sorted(os.listdir(tmp_path)) == ["ready", "taken"]


def test_a_listing_is_in_order_from_any_start_and_ends_at_a_loop(tmp_path):
    names = ["a.b", "a/b", "a/c/", "a/loop/", "a0", "b\udcff"]
    (tmp_path / "a/c").mkdir(parents=True)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    for name in (name for name in names if name[-1] != "/"):
        (tmp_path / name).touch()
    paths, tree = [f"{tmp_path}/{name}" for name in names], Tree("/elsewhere")
    for at, start in enumerate(paths):
        assert [entry[0] for entry in tree.entries(f"{tmp_path}/", start)] == paths[at:]


def test_deleting_from_a_directory_removes_a_link_and_not_what_it_leads_to(tmp_path):
    files.write_whole(f"{tmp_path}/mine/f", b"x")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path / "mine")
    tree = Tree("/elsewhere")
    [(path, _, stamp, _)] = tree.listing(f"{tmp_path}/out/")
    tree.delete(path, stamp, f"{tmp_path}/out/")
    assert (os.listdir(tmp_path / "out"), os.listdir(tmp_path / "mine")) == ([], ["f"])


def test_an_upload_is_placed_only_if_it_is_whole_and_nothing_else_has_come(tmp_path):
    tree, path = Tree("/elsewhere"), f"{tmp_path}/f"
    files.write_whole(f"{tmp_path}/original", b"ab")
    digest = files.digest_path(f"{tmp_path}/original")
    tree.append(path, "m", 0, b"aX")
    assert tree.finish(path, None, "m", digest, False) is None
    tree.append(path, "m", 0, b"ab")
    files.write_whole(path, b"theirs")
    with pytest.raises(OSError, match="changed"):
        tree.finish(path, None, "m", digest, False)
    assert sorted(os.listdir(tmp_path)) == ["f", "original"]
    assert (tmp_path / "f").read_text() == "theirs"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"host": "-oProxyCommand=x", "workdir": "/w"}, "host: must be like"),
        ({"host": "a b", "workdir": "/w"}, "host: must be like"),
        ({"host": "login"}, "workdir: must be the full path of a folder on login"),
        ({"host": "login", "workdir": "/scratch/$USER"}, "with no variable in it"),
        ({"host": "login", "workdir": "/w", "ssh": "-J 'a"}, "ssh: No closing quotation"),
        ({"python": "python3"}, "python: has a meaning only with the setting host"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        SlurmBackend.parse_settings(settings)


@pytest.mark.parametrize("url", ["ssh://me@login/a", "ssh://c", "ssh://c//a", "ssh://c/a/../b"])
def test_a_url_names_a_target_and_a_plain_path(url):
    with pytest.raises(ValueError, match="target"):
        normal_url(url)
