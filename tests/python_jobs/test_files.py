"""Files among a call's arguments, and the data files of the user's packages."""

import pytest

from batchyard import Batch, File, InvalidInput

pytestmark = pytest.mark.slow


def test_a_file_or_an_output_nested_in_an_argument_is_an_input(script):
    main = """
        import dataclasses
        @dataclasses.dataclass
        class Config:
            tables: dict
        def read(config):
            return {name: path and path.read_text() for name, path in config.tables.items()}
        made = batch.shell('printf made > "$out"', outputs={"out": "made.txt"})
        tables = {"a": File("a.txt"), "made": made["out"], "no": File("no.txt", optional=True)}
        add("nested", read, Config(tables))
        add("direct", lambda path: path.read_text(), File("b.txt"))
    """
    script.write(main, {"a.txt": "one", "b.txt": "two"})
    assert script.run() == {"nested": {"a": "one", "made": "made", "no": None}, "direct": "two"}
    script.edit("a.txt", "one", "three")
    assert script.run()["nested"]["a"] == "three"
    assert script.ran == {"nested"}
    assert script.why["nested"] == 'input "a.txt" changed'


def test_a_nested_file_that_is_missing_is_refused(project):
    batch = Batch("missing")
    batch.python(len, {"table": File("absent.csv")})
    with pytest.raises(InvalidInput, match=r"absent\.csv"):
        batch.run()


def test_a_path_of_a_file_that_is_no_input_is_warned_of(script):
    main = """
        add("forgotten", str, {"table": Path("a.txt")})
        add("declared", lambda path, table: 1, Path("b.txt"), inputs={"table": "b.txt"})
        add("no file", str, [Path("."), Path("absent")])
    """
    script.write(main, {"a.txt": "", "b.txt": ""})
    script.run()
    assert script.stderr.count("Warning") == 1
    assert 'gets the path of "a.txt", which is not one of its inputs' in script.stderr


PACKAGE = {
    "src/pkg/__init__.py": "",
    "src/pkg/tables.py": """
        import importlib.resources, pathlib, pkgutil
        TEMPLATES = pathlib.Path(__file__).parent / "templates"
        AT_IMPORT = (pathlib.Path(__file__).parent / "early.txt").read_text()
        def resource(): return importlib.resources.files("pkg").joinpath("a.txt").read_text()
        def data(): return pkgutil.get_data("pkg", "b.txt").decode()
        def template(name): return (TEMPLATES / f"{name}.txt").read_text()
        def early(): return AT_IMPORT
    """,
    "src/pkg/a.txt": "a",
    "src/pkg/b.txt": "b",
    "src/pkg/early.txt": "early",
    "src/pkg/templates/t.txt": "t",
}
READERS = """
    sys.path.insert(0, "src")
    from pkg import tables
    add("resource", tables.resource)
    add("data", tables.data)
    add("template", tables.template, "t")
    add("early", tables.early)
"""
READ = {"resource": "a", "data": "b", "template": "t", "early": "early"}


def test_a_package_s_data_file_reruns_the_jobs_that_may_read_it(script):
    script.write(READERS, PACKAGE)
    assert script.run() == READ
    for name, job in [("a.txt", "resource"), ("templates/t.txt", "template")]:
        script.project.write(f"src/pkg/{name}", "new")
        assert script.run()[job] == "new"
        assert script.ran == {job}
        assert script.why[job] == f'data file "pkg/{name}" changed'


def test_data_files_travel_to_where_the_package_is_not(script):
    script.write(READERS + "    import shutil; shutil.rmtree('src')\n", PACKAGE)
    assert script.run() == READ
