"""The values of the scientific libraries, as arguments, globals and results."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
VALUES = Path(__file__).with_name("library_values.py").read_text()

EVERY_WAY = """
import re

def shown(value):
    if hasattr(value, "predict") and hasattr(value, "classes_") and not hasattr(value, "steps"):
        value = value.predict(np.eye(3))
    elif isinstance(value, np.random.Generator | np.random.RandomState):
        value = value.bytes(4)
    elif isinstance(value, pl.LazyFrame):
        value = value.collect()
    return re.sub(r"0x\\w+|'[abc]'", "", repr(value))

expected = {name: shown(value) for name, value in values().items()}
for name, VALUE in values().items():
    given = batch.python(shown, VALUE, name=f"argument {name}", isolate=False)
    made = batch.python(lambda: VALUE, name=f"global {name}", isolate=False)
    taken = batch.python(shown, made, name=f"result {name}", isolate=False)
    add(name, lambda *texts: len(set(texts)), expected[name], given, taken, isolate=False)
run = batch.run(quiet=True, parallel=1)
print(*(f"ran: {job.name}: {job.why}" for job in run.jobs if job.state != "reused"), file=sys.stderr)
"""


@pytest.mark.parametrize("place", ["script", "module"])
def test_they_arrive_whole_and_are_reused_by_the_next_process(script, place):
    head = VALUES if place == "script" else "from library import *"
    script.write(head + EVERY_WAY, {"library.py": VALUES})
    different = {name for name, count in script.run().items() if count != 1}
    assert not different
    assert "Warning" not in script.stderr
    script.run()
    assert "ran:" not in script.stderr


def test_a_hydra_config_is_reused_and_its_resolvers_work(script):
    main = """
        import hydra
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("twice", lambda n: 2 * n)
        @hydra.main(version_base=None, config_path="conf", config_name="c")
        def main(cfg):
            add("job", lambda c: [c.model.width, c.name], cfg)
            add("part", lambda model: model.width, cfg.model)
        main()
    """
    config = "size: 3\nname: ${hydra:job.name}\nmodel:\n  width: ${twice:${size}}\n"
    script.write(main, {"conf/c.yaml": config})
    assert script.run() == {"job": [6, "main"], "part": 6}
    script.run()
    assert script.ran == set()
    script.edit("conf/c.yaml", "size: 3", "size: 4")
    assert script.run() == {"job": [8, "main"], "part": 8}
    assert "argument 1.size changed" in script.why["job"]


def test_a_field_that_differs_in_every_run_is_named(script):
    main = """
        import dataclasses, time, helpers
        @dataclasses.dataclass
        class Config:
            rate: float
            run: dict
        CONFIG = Config(1, {"name": "a", "started": time.time()})
        add("argument", lambda config: 1, CONFIG)
        add("plain", lambda config: 1, CONFIG.run)
        add("global", lambda: CONFIG.rate)
        add("imported", helpers.f)
        jobs["unnamed"] = batch.python(len, CONFIG.run)
    """
    helpers = "import time\nRUN = {'n': 1, 'started': time.time()}\ndef f(): return RUN['n']"
    script.write(main, {"helpers.py": helpers})
    script.run()
    script.run()
    assert script.why == {
        "argument": "argument 1.run['started'] changed",
        "plain": "argument 1['started'] changed",
        "global": "constant CONFIG.run['started'] changed",
        "imported": "constant helpers.RUN['started'] changed",
        "unnamed": "it has not succeeded before "
        "(since an earlier call, argument 1['started'] changed)",
    }


def test_values_that_refer_to_each_other_count_alike_under_any_hash_seed(script):
    helpers = """
        import enum
        Colour = enum.Enum("Colour", "RED GREEN")
        CODES = {Colour.RED: 1}
        def code(): return CODES[Colour.RED]
    """
    script.write("import h; add('job', h.code)", {"h.py": helpers})
    script.run()
    for seed in "1234":
        script.env["PYTHONHASHSEED"] = seed
        assert script.run() == {"job": 1}
        assert script.ran == set()


def test_replicates_that_draw_from_a_distribution_differ(script):
    script.write("""
        import numpy as np, scipy.stats
        np.random.seed(0)
        for name in "ab":
            add(name, lambda dist: dist.rvs(), scipy.stats.norm())
    """)
    assert len(set(script.run().values())) == 2


def test_an_object_that_the_script_has_once_is_one_object_in_the_job(script):
    main = """
        import helpers
        from helpers import CONFIG
        SEEN = []
        def append(given):
            given.append(1)
            return SEEN
        def configure(rate):
            CONFIG.rate = rate
            return helpers.rate()
        def configure_given(config):
            config.rate = 7
            return helpers.rate()
        def mark(rows):
            rows[0][0] = 1
            return rows
        add("global", append, SEEN)
        add("module", configure, 5)
        add("given", configure_given, CONFIG)
        add("rows", mark, [[0]] * 2)
    """
    helpers = """
        import types
        CONFIG = types.SimpleNamespace(rate=1)
        def rate(): return CONFIG.rate
    """
    script.write(main, {"helpers.py": helpers})
    assert script.run() == {"global": [1], "module": 5, "given": 7, "rows": [[1], [1]]}
    script.edit("main.py", "[[0]] * 2", "[[0], [0]]")
    script.edit("main.py", "append, SEEN", "append, []")
    assert script.run() == {"global": [], "module": 5, "given": 7, "rows": [[1], [0]]}
    assert script.ran == {"global", "rows"}


def test_a_large_value_that_is_changed_and_changed_back_is_refused(script):
    script.write("""
        import numpy as np
        TABLE = np.ones(20_000)
        for n in range(2):
            TABLE[n] = 0
            add(str(n), lambda: TABLE.argmin())
            TABLE[n] = 1
        TABLE[0] = 0
    """)
    assert (
        "a large ndarray (TABLE) was changed" in script.project.python("main.py", status=2).stderr
    )
