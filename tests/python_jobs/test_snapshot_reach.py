"""What a function's digest covers, and that a job runs just that, in real interpreters."""

import hashlib
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from textwrap import dedent

import pytest

pytestmark = pytest.mark.slow

# Imported by the scripts under test. It stores their calls where `WORKER` finds them.
DRIVER = """
import os, pickle
from batchyard.core.spec import ResultOf
from batchyard.snapshot.serializer import Serializer

class Result:
    def __init__(self, name):
        self.name = name

class Batch:
    def __init__(self):
        self.calls = {}
        self.serializer = Serializer(os.getcwd(),
                               lambda result: ResultOf(list(self.calls).index(result.name)),
                               (Result, Batch), hashing="NO_HASHING" not in os.environ,
                               roots_of=lambda job: list(self.calls.values())[job].roots)

    def add(self, name, fn, *args):
        self.calls[name] = self.serializer.serialize(fn, args, {})
        return Result(name)

    def save(self):
        assert self.serializer.finish() == []
        with open("calls.pickle", "wb") as file:
            pickle.dump(self.calls, file)

batch = Batch()
add, save = batch.add, batch.save
"""

WORKER = """
import io, json, pickle, sys, traceback
from batchyard.runtime.pickles.loading import CallLoader, dump_result, load_value

blobs, report = {}, {}
loader = CallLoader(lambda key: io.BytesIO(blobs[key]), sys.argv[1])
for path in sys.argv[2:]:
    results = []
    for name, call in pickle.load(open(path, "rb")).items():
        for blob in (call.function.blob, *call.function.shared, *call.shared):
            blobs[blob.key] = b"".join(blob.chunks())
        try:
            needs = [results[need.job] for need in call.needs]
            fn, args, params = loader.open(call.function.blob.key, call.arguments, needs)
            value = fn(*args, **params)
            results.append(dump_result(value))
        except Exception:
            value = traceback.format_exc()
            results.append(None)
        report.setdefault(name, []).append({"value": value, "strays": loader.untracked_files()})
    pickle.dump(results, open(path + ".results", "wb"))
print(json.dumps(report, default=repr))
"""


class Project:
    def __init__(self, root, files):
        self.root = root
        self.write({"driver.py": DRIVER, **files})

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(dedent(text))

    def edit(self, old, new):
        files = [*self.root.rglob("*.py"), *self.root.glob("*.txt")]
        [file] = [file for file in files if old in file.read_text()]
        file.write_text(file.read_text().replace(old, new))

    def python(self, *args, cwd=None, **env):
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **env}
        done = subprocess.run(
            [sys.executable, *args], cwd=cwd or self.root, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def serialize(self, *command, **env):
        self.python(*command or ["main.py"], **env)
        return pickle.loads((self.root / "calls.pickle").read_bytes())

    def digests(self, *command, **env):
        calls = self.serialize(*command, **env)
        assert not any(call.unstable or call.function.unstable for call in calls.values())
        return {name: (call.function.digest, call.digest) for name, call in calls.items()}

    def report(self, *stored):
        paths = [str(self.root / name) for name in stored or ["calls.pickle"]]
        return json.loads(self.python("-c", WORKER, str(self.root), *paths, cwd="/"))

    def values(self):
        return {name: runs[0]["value"] for name, runs in self.report().items()}


# Each number from 100 up stands once, and the job whose name ends in it returns it.
EVERY_ROUTE = {
    "main.py": '''
        import abc, collections, contextlib, dataclasses, enum, functools, sys, typing
        from pathlib import Path
        import helpers, pkg.deep, plugin, space.inner
        from helpers import direct, Shape, doubled
        from driver import add, save

        LIMIT = 100
        WORDS = {"alpha", "beta", "gamma", "delta"}
        HERE = Path(__file__).parent
        def inner():
            """Documented."""
            return LIMIT
        def outer(): return inner() if "beta" in WORDS and HERE.name else __file__
        add("constant_100", outer)

        def even(n): return 101 if n == 0 else odd(n - 1)
        def odd(n): return even(n - 1)
        add("recursion_101", odd, 3)

        Count = typing.NewType("Count", int)
        def default(x: Count=102): return x
        add("default_102", default)
        def keyword(*, x=103): return x
        add("keyword_103", keyword)

        def plus(fn):
            @functools.wraps(fn)
            def wrapper(): return fn() + 104
            return wrapper
        @plus
        def decorated(): return 0
        add("decorator_104", decorated)

        @functools.lru_cache(maxsize=None)
        def cached(n): return cached(n - 1) if n else 105
        add("cache_105", cached, 2)

        class Base(abc.ABC):
            """Documented."""
            def get(self): return 106
        class Child(Base):
            def __call__(self): return super().get()
        add("instance_106", Child())
        add("method_106", Child().get)

        @dataclasses.dataclass(frozen=True, slots=True)
        class Point:
            x: int = 107
            @property
            def value(self): return self.x
        add("dataclass_107", lambda: Point().value)
        add("argument_107", lambda points: points[0].x, [Point()])

        class Colour(enum.Enum):
            RED = 108
        add("enum_108", lambda: Colour.RED.value)
        class Row(typing.NamedTuple):
            """Documented."""
            n: int = 109
        add("namedtuple_109", lambda: Row().n)

        def passed(): return 110
        add("passed_110", lambda fn: fn(), passed)
        add("partial_110", functools.partial(lambda fn: fn(), passed))
        add("left_111", lambda: 111); add("right_112", lambda: 112)
        add("nested_113", (lambda: lambda: 113)())

        @contextlib.contextmanager
        def managed(): yield 114
        def manages():
            with managed() as value: return value
        add("contextmanager_114", manages)

        @functools.singledispatch
        def dispatch(x): return None
        @dispatch.register
        def _(x: int): return 115
        add("dispatch_115", dispatch, 1)

        class Lazy:
            @functools.cached_property
            def value(self): return 116
        add("cached_property_116", lambda: Lazy().value)

        IN_BODY = 117
        def has_class():
            class Local:
                value = IN_BODY
            return Local.value
        add("class_body_117", has_class)

        exec("def sourceless():\\n  'Documented.'\\n  return 118 if 'a' in {'a', 'b', 'c'} else 0")
        add("sourceless_118", sourceless)
        BIG = [119] * 20_000
        add("large_119", lambda: BIG[0])

        add("attribute_200", lambda: helpers.scale())
        add("by_name_200", helpers.scale)
        add("from_import_201", lambda: direct())
        add("inherited_202", lambda shape: shape.area(), Shape())
        add("config_203", helpers.configured)
        add("mutated_204", helpers.looked_up)
        add("registered_205", lambda: helpers.REGISTRY["plugin"]())
        add("effect_206", helpers.from_environment)
        @doubled
        def half(): return 0
        add("their_decorator_207", half)
        add("chosen_by_config_208", lambda: helpers.picked())
        add("package_300", lambda: pkg.deep.f())
        add("reexport_301", lambda: pkg.exported())
        add("star_302", lambda: pkg.starred())
        add("namespace_303", lambda: space.inner.f())

        def imports():
            import lazy
            return [lazy.one() for _ in "x"][0]
        add("inner_import_400", imports)
        def imports_from():
            from lazy import two as other
            return other()
        add("inner_from_401", imports_from)
        def imports_registry():
            import lazy_registry as registry
            return registry.ALL[0]()
        add("lazy_registry_402", imports_registry)
        def imports_dotted():
            import pkg.unloaded as module
            return module.f()
        add("inner_dotted_403", imports_dotted)
        import dynamic
        add("getattr_500", lambda name: getattr(dynamic, name)(), "chosen")
        save()
    ''',
    "helpers.py": '''
        """Documented."""
        import threading
        import environment
        FACTOR = 200
        LOCK = threading.Lock()
        UNUSED = "unused constant"
        def scale():
            """Documented."""
            with LOCK: return FACTOR
        def direct(): return 201
        def unused(): return "unused function"
        class Figure:
            def area(self): return 202
        class Shape(Figure): pass
        SETTING = int(open("setting.txt").read())
        def configured(): return SETTING
        def low(): return 0xD0
        def high(): return 0
        picked = low if int(open("choice.txt").read()) < 1e3 else high
        TABLE = {}
        TABLE["key"] = 204
        def looked_up(): return TABLE["key"]
        REGISTRY = {}
        def register(fn):
            REGISTRY[fn.__name__] = fn
            return fn
        def from_environment(): return environment.read()
        def doubled(fn): return lambda: fn() + 207
        if __name__ == "__main__":
            print("unused guard")
    ''',
    "setting.txt": "203",
    "choice.txt": "208",
    "plugin.py": "import helpers\n@helpers.register\ndef plugin(): return 205",
    "environment.py": """
        import os
        os.environ["SET_AT_IMPORT"] = "206"
        def read(): return int(os.environ["SET_AT_IMPORT"])
    """,
    "pkg/__init__.py": "from .parts import exported\nfrom .stars import *",
    "pkg/deep.py": "from . import parts\ndef f(): return parts.DEEP",
    "pkg/parts.py": "DEEP = 300\ndef exported(): return 301",
    "pkg/stars.py": "def starred(): return 302",
    "pkg/unloaded.py": "def f(): return 403",
    "space/inner.py": "def f(): return 303",
    "lazy.py": "N = 400\ndef one(): return N\ndef two(): return 401",
    "lazy_registry.py": "ALL = []\ndef keep(fn): ALL.append(fn)\n@keep\ndef f(): return 402",
    "dynamic.py": "def chosen(): return 500",
}


@pytest.fixture
def routes(tmp_path):
    return Project(tmp_path / "project", EVERY_ROUTE)


def changed(before, after):
    return {name for name in before if before[name] != after[name]}


@pytest.mark.parametrize("env", [{}, {"NO_HASHING": "1"}])
def test_a_job_runs_what_was_frozen_though_the_files_are_gone(routes, env):
    names = routes.serialize(**env)
    for file in routes.root.rglob("*.py"):
        file.unlink()
    (routes.root / "setting.txt").write_text("0")
    report = routes.report()
    assert {name: runs[0] for name, runs in report.items()} == {
        name: {"value": int(name[-3:]), "strays": {}} for name in names
    }


def test_an_edit_changes_the_digests_of_just_the_functions_that_reach_it(routes):
    before = routes.digests()
    # A module's side effects count for every function whose job imports the module.
    numbers = sorted({int(name[-3:]) for name in before} - {206})
    # One round for each bit of a number's index tells every pair of numbers apart.
    for bit in range(len(numbers).bit_length()):
        for wanted in (0, 1):
            edited = [n for index, n in enumerate(numbers) if index >> bit & 1 == wanted]
            routes.write(EVERY_ROUTE)
            for number in edited:
                bump(routes, number)
            assert changed(before, routes.digests()) == {
                name for name in before if int(name[-3:]) in edited
            }


def bump(project, number):
    for file in [*project.root.rglob("*.py"), *project.root.glob("*.txt")]:
        file.write_text(re.sub(rf"\b{number}\b", str(number + 7000), file.read_text()))


def test_a_side_effect_counts_for_the_jobs_that_import_its_module(routes):
    before = routes.digests()
    bump(routes, 206)
    rerun = changed(before, routes.digests())
    assert "effect_206" in rerun
    assert all(name[-3] == "2" for name in rerun)


def test_comments_layout_unused_code_hash_seed_and_location_change_nothing(routes, tmp_path):
    before = routes.digests(PYTHONHASHSEED="1")
    for file in routes.root.rglob("*.py"):
        text = file.read_text().replace("Documented.", "Other words.").replace("unused ", "idle ")
        text = text.replace("\ndef ", "\n\n# A comment.\ndef ").replace("Count=102", "Count = 0x66")
        file.write_text("# A comment.\n\n" + text.replace("; add(", "\nadd("))
    routes.root = routes.root.rename(tmp_path / "moved")
    assert routes.digests(PYTHONHASHSEED="2") == before


def test_parts_name_what_changed_and_a_named_function_keeps_its_identity(routes):
    before = routes.serialize()
    for number in (100, 200, 111):
        bump(routes, number)
    after = routes.serialize()
    for name, part in [("constant_100", "LIMIT"), ("by_name_200", "helpers.FACTOR")]:
        old, new = before[name].function, after[name].function
        assert changed(old.parts, new.parts) == {f"constant {part}"}
        assert old.identity == new.identity
    assert before["left_111"].function.identity != after["left_111"].function.identity


def script(tmp_path, main, **modules):
    files = {f"{name}.py": text for name, text in modules.items()}
    main = f"from driver import add, save\n{dedent(main)}\nsave()"
    return Project(tmp_path, {"main.py": main, **files})


@pytest.mark.parametrize(
    "lookup",
    [
        "globals()[name]",
        "eval(name)",
        "getattr(sys.modules[__name__], name)",
        "getattr(this, name)",
    ],
)
def test_a_computed_name_reaches_the_whole_script(tmp_path, lookup):
    main = f"""
        import sys, threading
        this, lock = sys.modules[__name__], threading.Lock()
        def helper(): return "old"
        def job(name): return {lookup}()
        add("job", job, "helper")
    """
    project = script(tmp_path, main)
    before = project.digests()
    assert project.values() == {"job": "old"}
    assert project.digests() == before
    project.edit('"old"', '"new"')
    assert project.digests() != before


def test_changes_between_two_jobs_are_seen(tmp_path):
    main = """
        import helpers, importlib, pathlib
        class Box:
            n = 0
        box, nested, N = Box(), {"a": [0]}, 0
        def helper(k=0): return k
        def job(): return N + nested["a"][0] + box.n + helper() + helpers.get()
        changes = ["pass", "N = 1", "nested['a'][0] = 1", "Box.n = 1", "box.n = 2",
                   "helper.__defaults__ = (1,)", "helpers.N = 1", "helpers.L.append(1)",
                   "pathlib.Path('helpers.py').write_text('def get(): return 3');"
                   "importlib.reload(helpers)"]
        for change in changes:
            exec(change)
            add(change, job)
    """
    project = script(tmp_path, main, helpers="N = 0\nL = []\ndef get(): return N + len(L)")
    assert len(set(project.digests().values())) == 9
    assert list(project.values().values()) == list(range(9))


def test_one_job_s_changes_never_reach_the_next(tmp_path):
    main = """
        import helpers
        from random import random
        SEEN = []
        class Counter: pass
        def job():
            SEEN.append(1)
            helpers.SEEN.append(1)
            Counter.n = getattr(Counter, "n", 0) + 1
            return len(SEEN), len(helpers.SEEN), Counter.n
        for name in "ab":
            add(name, job)
        for name in "cd":
            add(name, lambda: random())
    """
    project = script(tmp_path, main, helpers="SEEN = []")
    assert project.digests() == project.digests()
    values = project.values()
    assert values["a"] == values["b"] == [1, 1, 1]
    assert values["c"] != values["d"]


def test_a_warm_interpreter_switches_snapshots_and_quotes_their_lines(tmp_path):
    project = script(tmp_path, "import helpers; add('job', helpers.f)", helpers="def f(): return 1")
    project.serialize()
    shutil.copy(tmp_path / "calls.pickle", tmp_path / "first")
    project.edit("return 1", "return 1 / 0")
    project.serialize()
    project.edit("return 1 / 0", "return 3")
    runs = project.report("first", "calls.pickle", "first")["job"]
    assert runs[0]["value"] == runs[2]["value"] == 1
    assert f'"{tmp_path}/helpers.py", line 1' in runs[1]["value"]
    assert "return 1 / 0" in runs[1]["value"]


def test_a_module_imported_by_a_computed_name_is_reported_by_every_call(tmp_path):
    main = """
        import importlib, helpers
        add("static", helpers.f)
        for name in "ab":
            add(name, lambda module: importlib.import_module(module).f(), "helpers")
        add("none", lambda: 0)
    """
    source = "def f(): return 1"
    project = script(tmp_path, main, helpers=source)
    project.serialize()
    stray = {str(tmp_path / "helpers.py"): hashlib.sha256(source.encode()).hexdigest()}
    untracked_files = [runs[0]["strays"] for runs in project.report().values()]
    assert untracked_files == [{}, stray, stray, {}]


def test_a_module_edited_after_its_import_runs_as_it_is_hashed(tmp_path):
    main = """
        import helpers, os, pathlib
        if "EDIT" in os.environ:
            pathlib.Path("helpers.py").write_text("N = 20\\ndef f(): return -N")
        add("job", helpers.f)
    """
    project = script(tmp_path, main, helpers="N = 1\ndef f(): return N")
    edited = project.digests(EDIT="1")
    assert project.values() == {"job": -20}
    assert project.digests() == edited


def test_a_script_edited_while_it_runs_counts_by_its_loaded_code(tmp_path):
    main = """
        import pathlib
        def job(): return 1
        file = pathlib.Path(__file__)
        file.write_text(file.read_text().replace("return " + "1", "return 2"))
        add("job", job)
    """
    project = script(tmp_path, main)
    assert project.digests() != project.digests()


def test_a_module_that_adds_jobs_at_import_is_not_imported_by_them(tmp_path):
    pipeline = """
        from driver import add
        class Box: n = 5
        def job(): return Box.n
        add("job", job)
        open("imports.log", "a").write("x")
    """
    project = script(tmp_path, "import pipeline", pipeline=pipeline)
    project.serialize()
    assert project.values() == {"job": 5}
    assert (tmp_path / "imports.log").read_text() == "x"


def test_a_script_s_class_is_itself_in_a_consumer_and_in_a_later_driver(tmp_path):
    main = """
        import dataclasses, enum, os, pickle
        from batchyard.runtime.pickles.loading import load_value
        class Kind(enum.Enum):
            A = 1
        @dataclasses.dataclass
        class Point:
            x: int
            kind: Kind = Kind.A
            def where(self): return self.x
        class Failure(Exception): pass
        method = Point.where
        made = add("made", lambda: (Point(1), Failure("x")))
        add("used", lambda made: made[0] == Point(1) and type(made[1]) is Failure, made)
        if os.path.exists("calls.pickle.results"):
            point, failure = load_value(pickle.load(open("calls.pickle.results", "rb"))[0])
            print(point == Point(1), type(failure) is Failure, Point.where is method)
    """
    project = script(tmp_path, main)
    project.serialize()
    assert project.values()["used"] is True
    assert project.python("main.py") == "True True True\n"


def test_a_need_changes_with_the_methods_of_an_imported_class(tmp_path):
    helpers = "class Model:\n    def predict(self): return 1"
    main = "import helpers; add('use', id, add('job', helpers.Model))"
    project = script(tmp_path, main, helpers=helpers)
    before = project.serialize()["use"].needs
    project.edit("return 1", "return 2")
    assert project.serialize()["use"].needs != before


NOTEBOOK = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in ["from driver import add, save", *sys.argv[1:], "save()"]:
    shell.run_cell(cell, store_history=True).raise_error()
"""


def test_notebook_cells_count_by_what_they_define(tmp_path):
    project = Project(tmp_path, {})

    def digests(*cells):
        jobs = "add('job', job); add('any', lambda: globals()['helper'](4))"
        return project.digests("-c", NOTEBOOK, *cells, jobs, IPYTHONDIR=str(tmp_path / "ipython"))

    helper, job = "def helper(x): return math.sqrt(x)", "def job(): return helper(9)"
    before = digests("import math", helper, job)
    assert project.values() == {"job": 3, "any": 2}
    assert digests("1 + 1", f"import math\n%pwd\n# A comment.\n{helper}\n{job}") == before
    after = digests("import math", helper, job, helper.replace("sqrt", "log"))
    assert changed(before, after) == {"job", "any"}


def test_a_traceback_quotes_a_notebook_cell(tmp_path):
    project = Project(tmp_path, {})
    cells = ["def job():\n    return {}['absent']", "add('job', job)"]
    project.serialize("-c", NOTEBOOK, *cells, IPYTHONDIR=str(tmp_path / "ipython"))
    assert "return {}['absent']" in project.values()["job"]


HIDDEN = {
    "an import into a global": """
        def load():
            global deep
            import deep
        def job():
            load()
            return deep.value()
    """,
    "an import in a class": """
        def job():
            class Holder:
                from deep import value
            return Holder.value()
    """,
    "an import that eval uses": """
        def job():
            import deep
            return eval("deep.value()")
    """,
    "a data frame's query": """
        import sys
        from deep import value
        class Frame:
            def query(self, text): return sys._getframe(1).f_globals[text[5:]]()
        def job(): return Frame().query("x > @value")
    """,
    "a model's formula": """
        import sys
        from deep import value
        def fit(text): return sys._getframe(1).f_globals[text[4:-3]]()
        def job(): return fit("y ~ value(x)")
    """,
    "a quoted annotation": """
        import typing
        from deep import value
        class Outer:
            inner: list["value"] | None
            other: "value"
        def job(): return typing.get_type_hints(Outer)["other"]()
    """,
}


@pytest.mark.parametrize("route", HIDDEN)
def test_a_name_that_no_instruction_loads_is_reached(tmp_path, route):
    files = {"helpers.py": HIDDEN[route], "deep.py": 'def value(): return "old"'}
    main = "from driver import add, save; import helpers; add('job', helpers.job); save()"
    project = Project(tmp_path, files | {"main.py": main})
    before = project.digests()
    assert project.values() == {"job": "old"}
    project.edit('"old"', '"new"')
    assert project.digests() != before
