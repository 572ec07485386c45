"""Reuse sees the code and constants that a job reaches by indirect routes, and no comments."""

import pytest

pytestmark = pytest.mark.slow

MODEL = """
    import json, pathlib
    CFG = json.loads((pathlib.Path(__file__).parent / "cfg.json").read_text())
    class Model:
        def predict(self): return CFG["threshold"]
        def __str__(self): return str(self.predict())
    def scale(x): return 10 * x
    def fit(): return Model()
    def choose(): return scale
    def count(): return len([Model()])
"""


def test_the_code_and_constants_behind_a_result_count(script):
    main = """
        import model
        fitted = batch.python(model.fit, name="fit")
        add("method", lambda m: m.predict(), fitted)
        add("passed on", lambda m: m[0].predict(), batch.python(lambda m: [m], fitted, name="pass"))
        add("function", lambda f: f(2), batch.python(model.choose, name="choose"))
        add("plain", lambda n: n, batch.python(model.count, name="count"))
        shell = batch.shell('echo "$m" > "$out"', params={"m": fitted}, outputs={"out": "m.txt"})
        add("text", lambda path: int(path.read_text()), shell["out"])
        model.CFG["threshold"] += 100
        add("set later", lambda m: m.predict(), fitted)
        model.CFG["threshold"] -= 100
    """
    script.write(main, {"model.py": MODEL, "cfg.json": '{"threshold": 1}'})
    first = {"method": 1, "passed on": 1, "function": 20, "plain": 1, "text": 1, "set later": 101}
    assert script.run() == first
    script.edit("model.py", "def fit(): return", "# A comment.\ndef fit(): unused = 0; return")
    script.run()
    assert script.ran == set()
    script.edit("cfg.json", "1", "2")
    assert script.run() == first | {"method": 2, "passed on": 2, "text": 2, "set later": 102}
    assert script.ran == {"method", "passed on", "text", "set later"}
    assert script.why["method"] == 'the code behind the result of "fit" changed'
    script.edit("model.py", "10 * x", "30 * x")
    assert script.run()["function"] == 60
    assert script.ran == {"function"}


DEFAULTS = """
    import dataclasses, enum, functools, os, typing
    import attrs, pydantic
    def read(): return int(open("c.txt").read())
    class Pydantic(pydantic.BaseModel):
        a: int = pydantic.Field(read(), gt=0)
    @dataclasses.dataclass(slots=True)
    class Slots:
        a: int = read()
    @attrs.define
    class Attrs:
        a: int = attrs.field(default=read())
    class Init:
        def __init__(self, a=read()): self.a = a
    class Keyword:
        @classmethod
        def get(cls, *, a=read()): return a
        a = property(lambda self: self.get())
    class Child(Init): pass
    class Row(typing.NamedTuple):
        a: int = read()
    class Kind(enum.Enum):
        A = read()
    class Enum:
        a = property(lambda self: Kind.A.value)
    @functools.cache
    def cached(a=read()): return a
    class Cached:
        a = property(lambda self: cached())
"""


def test_defaults_that_were_read_at_import_count(script):
    names = ["Pydantic", "Slots", "Attrs", "Init", "Keyword", "Child", "Row", "Enum", "Cached"]
    jobs = "".join(f"add({name!r}, lambda: h.{name}().a, isolate=False)\n" for name in names)
    script.write(f"import h\n{jobs}", {"h.py": DEFAULTS, "c.txt": "1"})
    assert script.run() == dict.fromkeys(names, 1)
    script.run()
    assert script.ran == set()
    script.edit("c.txt", "1", "22")
    assert script.run() == dict.fromkeys(names, 22)


def test_code_that_a_dotted_name_names_counts(script):
    main = """
        import p.t
        from omegaconf import OmegaConf
        CONFIG = {"_target_": "p.nets.A"}
        add("dict", p.t.train, {"_target_": "p.nets.A"})
        add("config", p.t.train, OmegaConf.create({"_target_": "p.nets.A"}))
        add("global", lambda: p.t.train(CONFIG))
        add("literal", lambda: p.t.train({"_target_": "p.nets.A"}))
        add("not imported", p.t.train, {"_target_": "p.late.A"})
        add("other", p.t.train, {"_target_": "p.nets.B"})
    """
    nets = "class A:\n    def v(self): return 1\nclass B:\n    def v(self): return 0\n"
    train = "from hydra.utils import instantiate\ndef train(c): return instantiate(c).v()"
    files = {"p/__init__.py": "from . import nets", "p/t.py": train}
    script.write(main, files | {"p/nets.py": nets, "p/late.py": nets})
    first = script.run()
    for name in ("p/nets.py", "p/late.py"):
        script.edit(name, "return 1", "return 22  # A comment.")
    assert script.run() == dict.fromkeys(first, 22) | {"other": 0}
    assert script.ran == first.keys() - {"other"}


UNTRACKED = """
    import importlib, multiprocessing, runpy, subprocess
    ROOT = str(Path.cwd())
    def value_of(name): return importlib.import_module(name).VALUE
    def in_pool(method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(value_of, ["tool"])
    def in_child(*words):
        return int(subprocess.check_output([sys.executable, *words], cwd=ROOT))
    def imports_late():
        import late
        return late.VALUE
    add("fork", in_pool, "fork")
    add("spawn", in_pool, "spawn")
    add("module", in_child, "-c", "import tool; print(tool.VALUE)")
    add("program", in_child, "program.py")
    add("by path", lambda: runpy.run_path(ROOT + "/tool.py")["VALUE"])
    add("computed", value_of, "tool")
    add("read at import", imports_late)
"""


def test_what_children_import_and_what_is_run_by_path_counts(script):
    files = {
        "tool.py": "VALUE = 1",
        "program.py": "import tool; print(tool.VALUE)",
        "late.py": "VALUE = int(open('value.txt').read())",
        "value.txt": "1",
    }
    script.write(UNTRACKED, files)
    first = script.run()
    assert set(first.values()) == {1}
    script.edit("tool.py", "VALUE", '"""A docstring."""\n# A comment.\nVALUE')
    script.run()
    assert script.ran == set()
    script.edit("tool.py", "= 1", "= 22")
    script.edit("value.txt", "1", "22")
    assert script.run() == dict.fromkeys(first, 22)


def test_a_child_still_runs_the_user_s_own_sitecustomize(script):
    main = """
        import subprocess
        add("job", subprocess.getoutput, f"{sys.executable} -c 'import sys; print(sys.marked)'")
    """
    script.write(main, {"site/sitecustomize.py": "import sys; sys.marked = 'yes'"})
    script.env["PYTHONPATH"] = str(script.project / "site")
    assert script.run() == {"job": "yes"}


def test_a_docstring_counts_only_for_code_that_reads_it(script):
    main = '''
        import inspect, h
        def own():
            """Old."""
        add("attribute", lambda: h.f.__doc__)
        add("argument", lambda f: inspect.getdoc(f), h.f)
        add("script", lambda: own.__doc__)
        add("caller", lambda: h.f() or own())
    '''
    script.write(main, {"h.py": 'def f():\n    """Old."""'})
    script.run()
    for name in ("main.py", "h.py"):
        script.edit(name, "Old.", "New.")
    assert script.run() == {
        "attribute": "New.",
        "argument": "New.",
        "script": "New.",
        "caller": None,
    }
    assert "caller" not in script.ran


def test_a_name_in_the_text_of_an_expression_counts(script):
    helpers = "import pandas as pd\nK = 1\ndef f(): return int(pd.eval('K * 2'))"
    script.write("import h; add('job', h.f)", {"h.py": helpers})
    assert script.run() == {"job": 2}
    script.edit("h.py", "K = 1", "K = 4")
    assert script.run() == {"job": 8}


AUTORELOAD = """
    import os, time
    from IPython.core.interactiveshell import InteractiveShell
    def write(value, age):
        lines = ["N = 0", "class C:", f"    def m(self): return {value} + N", "def g(): return C().m()"]
        Path("h.py").write_text("\\n".join(lines))
        os.utime("h.py", (time.time() - age,) * 2)
    def cell(text):
        InteractiveShell.instance().run_cell(text).raise_error()
    write(1, 60)
    cell("%load_ext autoreload\\n%autoreload 2")
    cell("import h, batchyard; b = batchyard.Batch('x'); ex = batchyard.Executor(); h.N = 100")
    cell("a = b.python(h.g, name='a'); seen = [ex.submit(h.g).result()]")
    write(22, 0)
    cell("c = b.python(h.g, name='c'); b.run(quiet=True); seen += [a.result(), c.result()]")
    cell("seen += [ex.submit(h.g).result(), h.g()]; ex.shutdown()")
    print(InteractiveShell.instance().user_ns["seen"])
    os._exit(sys.stdout.flush() or 0)
"""


def test_autoreload_reaches_a_batch_and_an_executor_that_exist_already(script):
    script.write(AUTORELOAD)
    done = script.project.python("main.py", env={"IPYTHONDIR": str(script.project / "ipython")})
    *before, job, call, direct = eval(done.stdout)
    assert before == [101, 101]
    assert job == call == direct
    assert direct % 100 == 22
    assert done.stderr == ""
