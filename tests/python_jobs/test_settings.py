"""What the script sets in modules and libraries reaches its jobs, or is warned of."""

import sys

import pytest

pytestmark = pytest.mark.slow

HELPERS = """
    import argparse, dataclasses, enum, functools, json, math, random, sqlite3, threading
    import attrs, numpy as np, pydantic
    from omegaconf import OmegaConf

    class CFG:
        lr = 1
        class Inner:
            depth = 1
        def method(self): return 1
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        n: int = 1
    @attrs.define
    class Slotted:
        n: int = 1
    class Model(pydantic.BaseModel):
        n: int = 1
    class Guarded:
        def __init__(self): self.n, self.lock = 1, threading.Lock()
    class Mode(enum.Enum):
        A = 1
        B = 22
    FROZEN, SLOTTED, MODEL, GUARDED, MODE = Frozen(), Slotted(), Model(), Guarded(), Mode.A
    ARGS, OMEGA = argparse.Namespace(n=1), OmegaConf.create({"n": 1})
    ARRAY, LARGE, RNG = np.ones(3), np.ones(20_000), random.Random(1)
    REGISTRY, CONNECTION, MISSING = {"a": lambda: 1}, None, object()
    def one(): return 1
    def other(): return 22
    def replaced(): return 1
    def swapped(): return 1
    @functools.cache
    def cached(): return 1
    def remembering(seen=[1]): return seen[-1]
    def through_default(model=MODEL, marker=MISSING): return model.n if marker is MISSING else None
    def override(target, **values):
        for name, value in values.items():
            setattr(target, name, value)
"""
SETTINGS = {
    "CFG.lr": "h.CFG.lr = 22",
    "CFG.Inner.depth": "h.CFG.Inner.depth = 22",
    "getattr(CFG, 'added', 1)": "h.CFG.added = 22",
    "CFG().method()": "h.CFG.method = lambda self: VALUE",
    "FROZEN.n": "h.FROZEN = h.Frozen(22)",
    "SLOTTED.n": "h.SLOTTED.n = 22",
    "through_default()": "h.MODEL.n = 22",
    "GUARDED.n": "h.GUARDED.n = 22",
    "MODE.value": "h.MODE = h.Mode.B",
    "ARGS.n": "h.override(h.ARGS, n=22)",
    "OMEGA.n": "h.OMEGA.n = 22",
    "int(ARRAY[0])": "h.ARRAY[0] = 22",
    "int(LARGE[0])": "h.LARGE = h.LARGE * 22",
    "RNG.randrange(100) - 16": "h.RNG = h.random.Random(32)",
    "REGISTRY['a']()": "h.REGISTRY['a'] = lambda: VALUE",
    "replaced()": "h.replaced = lambda: VALUE",
    "swapped()": "h.swapped = h.other",
    "cached()": "h.cached = h.functools.partial(max, 22, 0)",
    "remembering()": "h.remembering.__defaults__[0].append(22)",
    "math.floor(1.5)": "h.math.floor = lambda x: VALUE",
}
READERS = "".join(f"    def read_{n}(): return {text}\n" for n, text in enumerate(SETTINGS))
FILES = {"h.py": HELPERS + READERS}
JOBS = "\n".join(f"add({text!r}, h.read_{n})" for n, text in enumerate(SETTINGS))
CHANGES = "\n".join(SETTINGS.values())


def test_every_kind_of_setting_reaches_the_job_and_its_fingerprint(script):
    script.write(f"import h\nVALUE = 22\n{JOBS}", FILES)
    assert script.run() == dict.fromkeys(SETTINGS, 1)
    script.write(f"import h\nVALUE = 22\n{CHANGES}\n{JOBS}")
    expected = dict.fromkeys(SETTINGS, 22) | {"RNG.randrange(100) - 16": -7}
    assert script.run() == expected
    assert script.stderr == ""
    script.run()
    assert script.ran == set()
    script.edit("main.py", "VALUE = 22", "VALUE = 33")
    assert script.run() == expected | {k: 33 for k, text in SETTINGS.items() if "VALUE" in text}


def test_a_warm_interpreter_gets_each_call_s_settings_and_no_other_s(script):
    main = """
        import h, math, logging
        def read(): return [h.CFG.lr, getattr(h.CFG, "added", 1), h.replaced(), h.MODEL.n, math.floor(1.5)]
        original, floor = h.replaced, math.floor
        with Executor(parallel=1) as executor:
            seen = [executor.submit(read).result()]
            h.CFG.lr = h.CFG.added = h.MODEL.n = 2
            h.replaced, math.floor = lambda: 2, lambda x: 2
            seen.append(executor.submit(read).result())
            h.CFG.lr = h.MODEL.n = 1
            h.replaced, math.floor = original, floor
            del h.CFG.added
            seen.append(executor.submit(read).result())
        add("seen", list, seen)
    """
    script.write(main, FILES)
    assert script.run() == {"seen": [[1] * 5, [2] * 5, [1] * 5]}


ODD = """
    import collections, itertools, os, queue, tempfile
    class Marker: pass
    class Dotted(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__
    class Wrapper:
        def __init__(self): self.values = {"n": 1}
        def __getattr__(self, name): return self.values[name]
    class Folder:
        def __init__(self): self.path = tempfile.mkdtemp()
        def __del__(self, remove=os.rmdir): remove(self.path)
    A, B, DOTTED, WRAPPER, FOLDER = Marker(), Marker(), Dotted(n=1), Wrapper(), Folder()
    BY_MARKER, MARKERS, QUEUE = {A: 1, B: 2}, {A, B}, queue.Queue()
    Pair = collections.namedtuple("Renamed", "a b")
    PAIR = Pair(1, 2)
    def read():
        facts = [B in MARKERS, isinstance(PAIR, Pair), os.path.isdir(FOLDER.path), QUEUE.empty()]
        return [BY_MARKER[B], DOTTED.n, WRAPPER.n, all(facts)]
"""


def test_values_that_a_copy_would_spoil_stay_usable(script):
    main = "import h\nh.DOTTED.n = 5\nh.WRAPPER.values['n'] = 6\nadd('job', h.read)"
    script.write(main, {"h.py": ODD})
    assert script.run() == {"job": [2, 5, 6, True]}
    assert script.stderr == ""


HOLDERS = """
    import random, threading, types
    CFG = types.SimpleNamespace(n=0, rng=random.Random())
    LOCKED = types.SimpleNamespace(n=0, lock=threading.Lock())
    WEIGHTY = types.SimpleNamespace(n=0, weights=[0] * 20_000)
    OPTIONS, STEPS = {"n": 0, "gone": 1, "rng": random.Random()}, [random.Random(), 1, 1]
    def read(): return [CFG.n, LOCKED.n, WEIGHTY.n, OPTIONS["n"], "gone" in OPTIONS, len(STEPS)]
"""


def test_a_config_that_is_sent_field_by_field_is_taken_anew_for_each_job(script):
    main = """
        import h
        def change(options, steps, n):
            options["n"] = n
            options.pop("gone", None)
            steps.pop()
        for n in (1, 2):
            h.CFG.n = h.LOCKED.n = h.WEIGHTY.n = n
            change(h.OPTIONS, h.STEPS, n)
            add(f"job{n}", h.read)
    """
    script.write(main, {"h.py": HOLDERS})
    assert script.run() == {"job1": [1, 1, 1, 1, False, 2], "job2": [2, 2, 2, 2, False, 1]}


def test_a_value_with_a_lambda_or_enum_keys_is_sent_if_a_helper_fills_it(script):
    module = """
        import collections, enum, random
        class Mode(enum.Enum): A = 1
        COUNTS, BY_MODE = collections.defaultdict(lambda: 0), {Mode.A: 0, "rng": random.Random()}
        def read(): return [COUNTS["a"], BY_MODE[Mode.A]]
    """
    main = """
        import h
        def put(table, key, value): table[key] = value
        for n in (1, 2):
            put(h.COUNTS, "a", n)
            put(h.BY_MODE, h.Mode.A, n)
            add(f"job{n}", h.read)
    """
    script.write(main, {"h.py": module})
    assert script.run() == {"job1": [1, 1], "job2": [2, 2]}


TABLES = """
    import collections
    LOADED, SCALED, BY_CALL, BY_IMPORT = None, [1] * 20_000, [1] * 20_000, [1] * 20_000
    NESTED, MODEL = {"a": [1] * 20_000}, collections.UserDict(table=[1] * 20_000)
    UNTOUCHED = [b"untouched"] * 20_000
    def _load():
        global LOADED
        LOADED = [2] * 20_000
    def _double(table): table[0] *= 2
    def _scale():
        for table in (SCALED, NESTED["a"], MODEL["table"]):
            _double(table)
    STEPS = [_load, _scale]
    def set_up():
        for step in STEPS:
            step()
    def _tables(): return [LOADED, SCALED, BY_CALL, BY_IMPORT, NESTED["a"], MODEL["table"]]
    def _count(): return len(UNTOUCHED)
    def read(): return [table and table[0] for table in _tables()] + [_count()]
"""


def test_a_large_table_is_sent_however_indirectly_the_script_changes_it(script):
    other = "import h\nh.BY_IMPORT[0] = 2\ndef prepare(): h.BY_CALL[0] = 2"
    main = "import h\nfrom other import prepare as go\nh.set_up()\ngo()\nadd('job', h.read)"
    script.write(main, {"h.py": TABLES, "other.py": other})
    assert script.run() == {"job": [2] * 6 + [20_000]}
    stored = [
        path.read_bytes() for path in script.project.folder.glob("**/blobs/**/*") if path.is_file()
    ]
    assert {b"untouched" in data for data in stored if len(data) > 30_000} == {False}


def test_a_setting_that_cannot_be_sent_is_warned_of_by_name(script):
    main = """
        import h
        h.CONNECTION = h.sqlite3.connect(":memory:")
        h.GUARDED.lock = h.threading.RLock()
        add("job", lambda: [h.CONNECTION, h.GUARDED.n])
    """
    script.write(main, FILES)
    assert script.run() == {"job": [None, 1]}
    assert "the script changes h.CONNECTION, a Connection that cannot be sent" in script.stderr
    assert "the script changes h.GUARDED.lock" in script.stderr


def test_a_mock_is_warned_of(script):
    main = """
        import h, unittest.mock
        with unittest.mock.patch("h.f"):
            add("job", lambda: h.f())
    """
    script.write(main, {"h.py": "def f(): return 1"})
    assert script.run() == {"job": 1}
    assert "the script changes h.f, a MagicMock that cannot be sent" in script.stderr


def test_a_variable_that_the_script_sets_counts_for_the_code_that_reads_it(script):
    script.write("""
        import os
        os.environ["MODE"] = "fast"
        add("reader", lambda: os.getenv("MODE"))
        add("other", lambda: len(os.environ["PATH"]) > 0)
    """)
    script.run()
    script.edit("main.py", '"fast"', '"slow"')
    assert script.run()["reader"] == "slow"
    assert script.why == {"reader": "variable MODE changed", "other": ""}
    script.edit("main.py", 'add("other"', 'os.environ.update(MODE="late"); add("other"')
    assert "changed the variable MODE after" in script.project.python("main.py", status=2).stderr


@pytest.mark.parametrize(
    "setting",
    ["import config", "for name in ['MODE']: os.environ[name] = Path('.env').read_text()[5:]"],
)
def test_a_variable_that_is_set_by_a_computed_name_counts_and_an_inherited_one_does_not(
    script, setting
):
    main = f"import os\n{setting}\nadd('set', lambda: os.getenv('MODE'))\n"
    files = {".env": "MODE=fast", "config.py": "from dotenv import load_dotenv\nload_dotenv()"}
    script.write(main + "add('inherited', lambda: os.getenv('SESSION'))", files)
    script.env["SESSION"] = "1"
    script.run()
    script.edit(".env", "fast", "slow")
    script.env["SESSION"] = "2"
    assert script.run()["set"] == "slow"
    assert script.ran == {"set"} or sys.platform != "linux"


def test_settings_reach_an_installed_class_and_a_module_with_a_computed_name(script):
    main = """
        import importlib, models.small
        from textwrap import TextWrapper
        TextWrapper.fill = lambda self, text: 22
        models.small.DEPTH = 22
        add("class", lambda: TextWrapper().fill("1"))
        add("module", lambda name: importlib.import_module(f"models.{name}").depth(), "small")
    """
    script.write(main, {"models/small.py": "DEPTH = 1\ndef depth(): return DEPTH"})
    assert script.run() == {"class": 22, "module": 22}


def test_error_filters_and_mpmath_s_precision_reach_the_job_and_count(script):
    main = """
        import warnings, h
        from mpmath import mp
        with Executor(parallel=1) as executor:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.filterwarnings("ignore", "harmless")
                seen = [executor.submit(h.fit, text).result() for text in ("slow", "harmless")]
            seen.append(executor.submit(h.fit, "slow").result())
        add("warm", list, seen)
        warnings.simplefilter("default", h.Diverged)
        add("fit", h.fit, "slow")
        mp.dps = 20
        add("digits", lambda: str(mp.mpf(1) / 3).count("3"))
    """
    module = """
        import warnings
        class Diverged(UserWarning): pass
        warnings.warn("on import", Diverged)
        def fit(text):
            try: warnings.warn(text, Diverged)
            except Diverged: return "raised"
    """
    script.write(main, {"h.py": module})
    assert script.run() == {"warm": ["raised", None, None], "fit": None, "digits": 20}
    script.edit("main.py", '"default"', '"error"')
    script.edit("main.py", "dps = 20", "dps = 30")
    assert script.run() == {"warm": ["raised", None, None], "fit": "raised", "digits": 30}


def test_a_library_s_setting_that_stays_behind_is_warned_of_where_it_matters(script):
    main = """
        import locale, time
        def careful():
            locale.setlocale(locale.LC_ALL, "C")
            return time.strftime("%%")
        add("careful", careful)
        add("careless", lambda: time.strftime("%%"))
        add("unaffected", lambda: 1)
        print("then", file=sys.stderr)
        add("affected", lambda: time.strftime("%%"))
    """
    script.write(main)
    script.run()
    assert script.stderr == "then\n"
    script.edit(
        "main.py", 'add("careless", lambda: time.strftime("%%"))', 'locale.setlocale(0, "C")'
    )
    script.run()
    assert script.stderr.startswith("then\n")
    assert "the script uses setlocale, and such settings of locale are not sent" in script.stderr


def test_print_options_are_warned_of_where_a_job_formats_with_them(script):
    main = """
        import numpy
        numpy.set_printoptions(precision=2)
        add("sum", lambda: int(numpy.ones(2).sum()))
        print("then", file=sys.stderr)
        add("text", lambda: numpy.array2string(numpy.ones(2) / 3))
    """
    script.write(main)
    script.run()
    assert script.stderr.startswith("then\n")
    assert "the script uses set_printoptions" in script.stderr


def test_a_file_that_a_job_gives_to_exec_counts(script):
    main = """
        def rate(path):
            names = {}
            exec(Path(path).read_text(), names)
            return names["RATE"]
        add("job", rate, str(Path("config.py").absolute()))
    """
    script.write(main, {"config.py": "RATE = 1\n"})
    script.run()
    script.edit("config.py", "1", "22")
    assert script.run() == {"job": 22}
    script.run()
    assert script.ran == set()


def test_the_script_s_random_state_is_not_sent(script):
    main = """
        import h, random
        random.seed(0)
        h.SEEDED.random()
        for name in "ab":
            add(name, lambda: [random.random(), h.UNSEEDED.random(), h.BOX.rng.random(), h.SEEDED.random()])
    """
    helpers = """
        import random, types, numpy as np
        UNSEEDED, SEEDED = np.random.default_rng(), random.Random(0)
        BOX = types.SimpleNamespace(rng=random.Random())
    """
    script.write(main, {"h.py": helpers})
    a, b = script.run().values()
    assert all(x != y for x, y in zip(a[:3], b[:3], strict=True))
    assert a[3] == b[3] == pytest.approx(0.8444218515)


def test_the_logging_level_reaches_the_job_and_reruns_nothing(script):
    script.write("""
        import logging
        logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
        logging.getLogger("noisy").setLevel(logging.ERROR)
        def job():
            logging.getLogger("model").info("fitting")
            logging.getLogger("noisy").warning("chatter")
        job = add("job", job)
        batch.run(quiet=True)
        add("log", str, job.log("stderr"))
    """)
    assert script.run()["log"] == "INFO: fitting\n"
    script.edit("main.py", "logging.INFO", "logging.DEBUG")
    script.run()
    assert script.ran == set()


def test_libraries_options_reach_the_job_and_count(script):
    script.write("""
        import decimal, numpy as np, pandas as pd, sklearn
        from sklearn.preprocessing import StandardScaler
        if True:
            sklearn.set_config(transform_output="pandas")
            np.seterr(divide="raise")
            pd.set_option("compute.use_numexpr", False)
            decimal.getcontext().prec = 3
        add("job", lambda: [
            type(StandardScaler().fit_transform([[1], [2]])).__name__,
            np.geterr()["divide"],
            pd.get_option("compute.use_numexpr"),
            len(str(decimal.Decimal(1) / 3)),
        ])
    """)
    assert script.run() == {"job": ["DataFrame", "raise", False, 5]}
    script.edit("main.py", "if True", "if False")
    assert script.run() == {"job": ["ndarray", "warn", True, 30]}


def test_a_module_edited_after_its_import_is_warned_of_and_keeps_the_script_s_values(script):
    main = """
        import h
        h.N = 5
        Path("h.py").write_text("N = 1\\nM = 20\\ndef f(): return [N, -M]")
        add("job", h.f)
    """
    script.write(main, {"h.py": "N = 1\nM = 2\ndef f(): return [N, M]"})
    assert script.run() == {"job": [5, -20]}
    assert 'the module "h" was edited after it was imported' in script.stderr
