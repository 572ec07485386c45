"""`debug` in a job's image, through a real terminal."""

import pytest

from terminal import Terminal

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]

SHELL, PDB = "(debug) $ ", "(Pdb) "


def test_a_shell_opens_in_the_image_with_inputs_mounts_and_secrets(
    batch_in, engine, project, monkeypatch
):
    monkeypatch.setenv("MY_TOKEN", "it's\nsecret")
    project.write("in.txt", "text\n")
    project.write("ref/genome", "acgt\n")
    batch = batch_in(engine, "bash", mounts=["ref:/ref:ro"], secrets={"TOKEN": "env:MY_TOKEN"})
    script = 'echo half > "$out"; cat "${all[@]}" /ref/genome; exit 3'
    batch.shell(script, name="job", inputs={"all": ["in.txt"]}, outputs={"out": "out"})
    batch.run(check=False, quiet=True)
    with Terminal("debug", "job") as terminal:
        left = terminal.expect(SHELL).partition("what it left: ")[2].splitlines()[0]
        assert terminal.ask("ls /app /etc/debian_version 2>&1 | grep -c .") == "2\n"
        assert terminal.ask('job; echo "ended $?"') == "text\nacgt\nended 3\n"
        assert terminal.ask('[ -t 0 ] && echo "$TOKEN"') == "it's\nsecret\n"
        assert terminal.ask(f"cat {left}/outputs/out") == "half\n"
        assert "Read-only" in terminal.ask('echo x > "${all[0]}"')
        assert terminal.finish("exit 0") == 0
    assert not (project / "out").exists()


def test_an_image_without_bash_gives_sh_and_a_closed_terminal_ends_it(batch_in, bed):
    batch = batch_in("podman")
    batch.shell('echo "$n"; false', name="job", params={"n": "a b"})
    batch.run(check=False, quiet=True)
    with Terminal("debug", "job") as terminal:
        terminal.expect(SHELL)
        assert terminal.ask('job; echo "ended $?"') == "a b\nended 1\n"
        assert len(bed.containers()) == 1


@pytest.mark.parametrize(("image", "setup"), [("python", ""), ("full", "export X=1")])
def test_pdb_opens_in_an_image_even_without_a_shell(batch_in, image, setup):
    def work(n):
        return 1 / n

    batch = batch_in("podman", image)
    batch.python(work, 0, name="job", **({"setup": setup} if setup else {}))
    batch.run(check=False, quiet=True)
    with Terminal("debug", "job") as terminal:
        assert "-> return 1 / n" in terminal.expect(PDB)
        assert terminal.ask("import os; os.path.exists('/etc/debian_version')", PDB) == "False\n"
        assert "ZeroDivisionError" in terminal.ask("continue", PDB)
        assert terminal.finish("quit") == 1
