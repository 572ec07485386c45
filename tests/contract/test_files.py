"""What holds for a job's files and leftover processes on every back end."""

import os

import pytest

from batchyard import Batch, Temp
from support import ran

pytestmark = pytest.mark.slow


def test_a_rerun_has_the_same_paths_and_leaves_equal_outputs_alone(site):
    site.write("a/x.txt", "abc\n")
    site.write("ref/g.fa", "ACGT\n")
    before = os.umask(0o027)

    def build(comment):
        batch = Batch("paths")
        index = batch.shell('echo 4 > "$o"', name="index", outputs={"o": Temp("x.txt.idx")})
        batch.shell(
            f"""# {comment}
            sed -i s/a/A/ "$i"; touch "$ref/g.fa.fai"
            cat "$i" "$i.idx" "$ref/g.fa" > "$o"; echo "$o $i $PWD" > "$d/paths"
            """,
            name="edit",
            inputs={"i": "a/x.txt", "index": index["o"], "ref": "ref/"},
            outputs={"o": "o", "d": "d/"},
            stage_in="copy",
        )
        batch.shell('cat "$d/paths"', name="below", inputs={"d": "d/"}, stage_in="link")
        return ran(batch.run()), os.stat("o").st_ino, os.stat("d/paths").st_ino

    try:
        first = build("a coment")
        assert build("a comment") == ({"edit"}, *first[1:])
    finally:
        os.umask(before)
    assert site.read("o") == "Abc\n4\nACGT\n"
    assert (site.read("a/x.txt"), os.listdir("ref")) == ("abc\n", ["g.fa"])
    assert [os.stat(path).st_mode & 0o777 for path in ("o", "d", "d/paths")] == [
        0o640,
        0o750,
        0o640,
    ]


def test_background_work_is_waited_for_and_a_server_is_ended(site, capsys):
    batch = Batch("leftovers")
    batch.shell('echo a > "$o"; (sleep 2; echo b >> "$o") >/dev/null 2>&1 &', outputs={"o": "o"})
    batch.shell('echo c > "$o"; sleep 600 >/dev/null 2>&1 &', name="server", outputs={"o": "p"})
    batch.run(quiet=True)
    assert (site.read("o"), site.read("p")) == ("a\nb\n", "c\n")
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith('warning: job "server": it left sleep running')
