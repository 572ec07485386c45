"""Stores Python jobs as this version leaves them: `python store_python.py` writes an archive.

As with `store.py`, it is run once for a release, in an environment in a temporary folder.
"""

import subprocess
import sys
import tarfile
import tempfile
import textwrap
from pathlib import Path

import batchyard

FILES = {
    "pkg/__init__.py": "from .shapes import Shape",
    "pkg/limit.txt": "7",
    "pkg/unread.txt": "unread",
    "pkg/shapes.py": '''
        """Shapes."""
        import collections, dataclasses, enum, functools, logging, pathlib, re, threading
        LOG, LOCK, WORD = logging.getLogger(__name__), threading.Lock(), re.compile(r"\\w+")
        LIMIT = int((pathlib.Path(__file__).parent / "limit.txt").read_text())
        SIDES, REGISTRY, TABLE, MISSING = 4, {}, list(range(20_000)), object()
        Pair = collections.namedtuple("Pair", "a b")
        class Colour(enum.Enum):
            RED = 1
        @dataclasses.dataclass
        class Config:
            rate: float = 0.5
            sizes: list = dataclasses.field(default_factory=list)
        CONFIG = Config()
        class Shape:
            """A shape."""
            scale = 2
            def __init__(self, sides=SIDES, marker=MISSING): self.sides = sides
            def area(self): return self.sides * self.scale
        def register(function):
            REGISTRY[function.__name__] = function
            return function
        @register
        def registered(): return 1
        @functools.lru_cache(maxsize=8)
        def cached(n=3): return n
        def everything():
            with LOCK:
                LOG.info("running pkg.shapes")
                found = {}
                found["area"] = Shape().area() + CONFIG.rate + Colour.RED.value + Pair(1, 2).b
                return found, LIMIT, TABLE[5], REGISTRY["registered"](), cached(), WORD.pattern
        def limit(): return LIMIT
    ''',
    "settings.py": """
        class CFG:
            rate = 1
        N = 1
        def rate(): return CFG.rate
        def n(): return N
    """,
    "main.py": """
        import functools, json, logging, sys
        from pathlib import Path
        import batchyard, settings
        from batchyard import Batch, File, InvalidInput, read_sheet
        from pkg import Shape, shapes

        logging.basicConfig(level=logging.WARNING)
        settings.N = settings.CFG.rate = 5
        WORDS, LARGE = {"a", "b"}, [1] * 20_000
        class Local:
            def size(self): return len(WORDS)
        def ours():
            try:
                return read_sheet("absent.csv")
            except InvalidInput:
                return [InvalidInput("stored"), File("a.txt"), batchyard.JobFailed]

        # Users get one from `Output.files()`.
        url = sys.modules[File.__module__].Url("s3://bucket/a.txt")
        batch = Batch("python")
        jobs = [
            batch.python(shapes.everything),
            batch.python(shapes.limit),
            batch.python(settings.n),
            batch.python(Shape.area, Shape(3)),
            batch.python(lambda config, name: config.rate, shapes.Config(), "settings.json"),
            batch.python(lambda: Local().size() + LARGE[0]),
            batch.python(len, LARGE),
            batch.python(functools.partial(max, 2), 1),
            batch.python(str, {"path": Path("results"), "sizes": [1, (2, 3)]}),
            batch.python(lambda url: url.stem, url),
            batch.python(lambda kind: kind.__name__, InvalidInput),
            *(batch.python(lambda: n * n) for n in range(2)),
        ]
        jobs.append(batch.python(len, jobs[:3]))
        made = batch.python(ours, name="ours")
        shape = batch.python(Shape, name="shape")
        faulty = batch.python(settings.rate, name="faulty")
        run = batch.run(quiet=True)
        error, file, kind = made.result()
        assert type(error) is InvalidInput and type(file) is File and kind is batchyard.JobFailed
        assert shape.result().area() == 8
        ran = [job.name for job in run.jobs if job.state != "reused"]
        print(json.dumps({"ran": ran, "rate": faulty.result(), "results": [job.result() for job in jobs]}))
    """,
}


def main():
    archive = Path(__file__).with_name("stored_python") / f"{batchyard.__version__}.tar.gz"
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(textwrap.dedent(text))
        with open(f"{folder}/printed.json", "w") as printed:
            subprocess.run(
                [sys.executable, "-B", "main.py"], cwd=folder, stdout=printed, check=True
            )
        with tarfile.open(archive, "x:gz") as tar:
            tar.add(folder, ".", filter=lambda f: None if "pycache" in f.name else f)


if __name__ == "__main__":
    main()
