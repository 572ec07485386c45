"""Random projects, edited at random: each job's result is that of a direct call in a new Python."""

import json
import random
import re

import pytest

pytestmark = pytest.mark.slow

# Each pattern defines `value@()` in its module, from numbers (`#`) and from the value of an earlier
# pattern (`$`). `@` becomes a suffix. The second text, if any, is a setting that the script may make.
PATTERNS = [
    ("N@ = #\ndef value@(): return N@ + $", "M.N@ = #"),
    ("class C@:\n    n = #\ndef value@(): return C@.n + $", "M.C@.n = #"),
    (
        "class C@:\n    def get(self): return # + $\ndef value@(): return C@().get()",
        "M.C@.get = lambda self: #",
    ),
    ("def f@(): return #\ndef value@(): return f@() + $", "M.f@ = lambda: #"),
    ("O@ = types.SimpleNamespace(n=#)\ndef value@(o=O@): return o.n + $", "M.O@.n = #"),
    (
        "@dataclasses.dataclass\nclass D@:\n    n: int = #\nO@ = D@()\ndef value@(): return O@.n + $",
        "M.O@ = M.D@(#)",
    ),
    ("R@ = {'k': lambda: #}\ndef value@(): return R@['k']() + $", "M.R@['k'] = lambda: #"),
    ("T@ = [#] * 10_000\ndef value@(): return T@[7] + $", "M.T@[7] = #"),
    ("N@ = read('@')\ndef value@(): return N@ + $", "M.N@ = #"),
    (
        "class C@:\n    def __init__(self, n=read('@')): self.n = n\ndef value@(): return C@().n + $",
        "",
    ),
    (
        "@dataclasses.dataclass(slots=True)\nclass S@:\n    n: int = read('@')\n"
        "def value@(): return S@().n + $",
        "",
    ),
    ("def plus@(f): return lambda: f() + #\n@plus@\ndef value@(): return $", ""),
    ("@functools.cache\ndef value@(n=read('@')): return n + $", ""),
    ("def value@():\n    import late@\n    return late@.N + $", ""),
    ("def value@(): return importlib.import_module('late' + '@').N + $", ""),
    ("def value@(): return runpy.run_path(HERE / 'late@.py')['N'] + $", ""),
    ("def f@():\n    '#'\ndef value@(): return int(f@.__doc__) + $", ""),
]
HEAD = """\
import dataclasses, functools, importlib, pathlib, runpy, types
HERE = pathlib.Path(__file__).parent
def read(name): return int((HERE / f"{name}.txt").read_text())
"""
BOX = "class Box@:\n    def get(self): return value@()\ndef make@(): return Box@()"
# How a job gets at a value. `call` adds a job, or calls the function at once.
ROUTES = [
    "call(M.value@)",
    "call(lambda: M.value@())",
    "call(lambda f: f(), M.value@)",
    "call(lambda box: box.get(), M.Box@())",
    "call(lambda box: box.get(), call(M.make@))",
    "call(lambda boxes: boxes[0].get(), call(lambda box: [box], call(M.make@)))",
    "call(lambda config: pkgutil.resolve_name(config['f'])(), {'f': 'M.value@'})",
]
SCRIPT = """\
import json, os, pkgutil, sys
import m0, m1, m2
if sys.argv[1] == "direct":
    def call(function, *args): return function(*args)
    def result(make):
        # A process of its own for each, so that no call sees what another did.
        if os.fork() == 0:
            print(make(), flush=True)
            os._exit(0)
        os.wait()
else:
    from batchyard import Batch
    batch, jobs = Batch("random"), []
    def call(function, *args): return batch.python(function, *args, isolate=sys.argv[1] == "isolated")
    def result(make): jobs.append(make())
{body}
if sys.argv[1] != "direct":
    run = batch.run(quiet=True, parallel=1)
    print(*(job.result() for job in jobs), sep="\\n")
    print(json.dumps([job.why for job in run.jobs if job.state != "reused"]), file=sys.stderr)
"""


class RandomProject:
    """Its texts hold each number once, so an edit replaces just one."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 1000
        self.files = {
            f"m{n}.py": HEAD + "".join(f"import m{k}\n" for k in range(n)) for n in range(3)
        }
        self.settings, self.jobs, earlier = {}, [], ["0"]
        for index, (code, setting) in enumerate(self.random.sample(PATTERNS, 9)):
            module, suffix = f"m{index // 3}", f"_{index}"
            used = self.random.choice(["0", *earlier]).removeprefix(f"{module}.")

            def filled(text, module=module, suffix=suffix, used=used):
                text = re.sub(r"(?<=[\w'])@", suffix, text).replace("$", used)
                return re.sub("#", self.number, text).replace("M.", f"{module}.")

            self.files[f"{module}.py"] += filled(f"{code}\n{BOX}\n")
            if "read(" in code:
                self.files[f"{suffix}.txt"] = self.number()
            if "late" in code:
                self.files[f"late{suffix}.py"] = filled("N = #\n")
            if setting:
                self.settings[filled(setting)] = self.random.random() < 0.3
            routes = self.random.sample(ROUTES, 2)
            self.jobs += [f"result(lambda: {filled(route)})" for route in routes]
            earlier.append(f"{module}.value{suffix}()")
        self.places = {line: self.random.choice([0, 0, 9]) for line in self.settings}

    def number(self, match=None):
        self.count += 1
        return str(self.count)

    def edit(self):
        if self.settings and self.random.random() < 0.4:
            line = self.random.choice(list(self.settings))
            self.settings[line] = not self.settings[line]
        else:
            numbers = [(n, f) for f, text in self.files.items() for n in re.findall(r"\d{4}", text)]
            number, name = self.random.choice(numbers)
            self.files[name] = self.files[name].replace(number, self.number())

    def comment(self):
        for name in self.files:
            if name.endswith(".py"):
                self.files[name] = "# A comment.\n" + self.files[name]

    def write(self, project):
        lines = list(self.jobs)
        for line in (line for line, is_made in self.settings.items() if is_made):
            # A large value may not change between two jobs.
            lines.insert(0 if ".T_" in line else self.places[line], line)
        for name, text in (self.files | {"main.py": SCRIPT.format(body="\n".join(lines))}).items():
            project.write(name, text)


@pytest.mark.parametrize("seed", range(6))
def test_every_result_is_that_of_the_direct_call(project, seed):
    generated = RandomProject(seed)
    mode, env = ("warm", "isolated")[seed % 2], {"PYTHONDONTWRITEBYTECODE": "1"}
    for _ in range(5):
        generated.write(project)
        direct = project.python("main.py", "direct", env=env)
        assert len(direct.stdout.split()) == len(generated.jobs), direct.stderr
        assert project.python("main.py", mode, env=env).stdout == direct.stdout
        last = generated.files.copy(), generated.settings.copy()
        for _ in range(3):
            generated.edit()
    generated.files, generated.settings = last
    generated.comment()
    generated.write(project)
    assert json.loads(project.python("main.py", mode, env=env).stderr) == []
