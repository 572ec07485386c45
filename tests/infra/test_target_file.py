"""Writing a target leaves the rest of batchyard.toml as it was."""

import os
import tomllib

import pytest

from batchyard.core.errors import InvalidInput
from batchyard.infra import target_file

THEIRS = """\
# Ask Ada before you change this.
default   = 'laptop'   # aligned on purpose

[targets.laptop]
backend = "local"
defaults = { time = 01:30:00, cpu = 0.50 }
"""
OURS = """
[targets.aws]   # the cloud
queue = "old"   # ours
spot-queue = "old-spot"
# Why we wait so long.
queue_wait = "2h"

[targets.aws.defaults]
memory = "4GiB"

[buckets."s3://x"]
anonymous = true
"""


def written(tmp_path, data, **changes):
    path = tmp_path / "batchyard.toml"
    path.write_bytes(data)
    target_file.write(str(path), "aws", changes)
    assert os.listdir(tmp_path) == ["batchyard.toml"]
    return path.read_bytes()


@pytest.mark.parametrize("text", ["", THEIRS, THEIRS.rstrip(), "# only a comment"])
def test_a_new_target_goes_after_all_that_is_there(tmp_path, text):
    after = written(tmp_path, text.encode(), queue="main", profile='é "x"').decode()
    assert after.startswith(text)
    assert tomllib.loads(after)["targets"]["aws"] == {"queue": "main", "profile": 'é "x"'}


@pytest.mark.parametrize(("mark", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_only_the_lines_of_changed_settings_change(tmp_path, mark, end):
    def encoded(text):
        return (mark + text.replace("\n", end)).encode()

    after = written(tmp_path, encoded(THEIRS + OURS), queue="new", spot_queue=None, region="r")
    wanted = OURS.replace('"old" ', '"new" ').replace('spot-queue = "old-spot"\n', "")
    assert after == encoded(THEIRS + wanted.replace('"2h"\n', '"2h"\nregion = "r"\n'))


@pytest.mark.parametrize(
    "text",
    [
        'targets.aws.queue = "old"\ndefault = "aws"\n',
        '[targets]\naws = { queue = "old" }\nother = { backend = "local" }\n',
        '[targets.aws.defaults]\ncpu = 1\n[buckets]\n[targets.other]\nbackend = "local"\n',
    ],
)
def test_a_target_in_another_spelling_is_edited(tmp_path, text):
    wanted = tomllib.loads(text)
    wanted["targets"]["aws"] |= {"queue": "new", "region": "r"}
    after = written(tmp_path, text.encode(), queue="new", region="r")
    assert tomllib.loads(after.decode()) == wanted


@pytest.mark.parametrize("heading", ["[targets.laptop]", "[targets.aws.defaults]"])
def test_a_new_setting_does_not_part_a_comment_from_the_heading_below_it(tmp_path, heading):
    ours, rest = '[targets.aws]\nqueue = "old"\n', f"\n# About\n# this.\n{heading}\ncpu = 1\n"
    after = written(tmp_path, (ours + rest).encode(), queue="new", region="r", profile="p")
    assert after.decode() == f'[targets.aws]\nqueue = "new"\nregion = "r"\nprofile = "p"\n{rest}'


@pytest.mark.parametrize(
    "data",
    [
        THEIRS.encode("utf-16"),
        b'targets = {a = {backend = "local"}}',
        b"targets = 3",
        b"[[targets.aws]]\nqueue = 1",
    ],
)
def test_a_file_that_cannot_be_edited_safely_is_left_alone(tmp_path, data):
    with pytest.raises(InvalidInput, match="without harm"):
        written(tmp_path, data, queue="main")
    assert (tmp_path / "batchyard.toml").read_bytes() == data


def test_a_link_and_a_mode_survive(tmp_path):
    real, link = tmp_path / "shared.toml", tmp_path / "batchyard.toml"
    real.write_text(THEIRS)
    real.chmod(0o600)
    link.symlink_to(real)
    target_file.write(str(link), "aws", {"queue": "main"})
    assert link.is_symlink()
    assert 'queue = "main"' in real.read_text()
    assert real.stat().st_mode & 0o777 == 0o600


def test_the_owner_and_the_group_survive(tmp_path):
    path = tmp_path / "batchyard.toml"
    path.touch()
    owners = (
        (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), max([os.getegid(), *os.getgroups()]))
    )
    os.chown(path, *owners)
    written(tmp_path, THEIRS.encode(), queue="main")
    assert (path.stat().st_uid, path.stat().st_gid) == owners
