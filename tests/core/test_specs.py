"""The jobs of a large batch are packed, and must come back exactly as a small batch has them."""

import enum
import random
from pathlib import Path

import pytest

from batchyard import Batch, File, InvalidInput, Temp
from batchyard.core import specs
from batchyard.core.call import NO_PARTS, Call
from batchyard.core.spec import FileSpec, JobSpec, Variable


class Text(str):
    __slots__ = ()


class Colour(enum.IntEnum):
    RED = 1


PATHS = ["o/{}.txt"] * 12 + [
    *("{}", "./o/{}", "o//{}", "o/{}/", "o/../{}", "o/.{}", "/data/{}", "~/{}", "é/{}", "o/{} x"),
    *("s3://bucket/{}", "file:///{}", "a:{}", ".batchyard/{}", "o/{}\0", "o/{}\udc80", "o/{}\n"),
    *("same", "same"),
]
PARAMS = [7, "text"] * 5 + ["", "é", "\0", "\udc80", 1.5, True, None, 2**70, Colour.RED, Text("t")]
PARAMS += [[1, 2], [], {"k": 1}, {1: "a"}, list(range(100))]


def written(seed):
    """A batch of jobs that are mostly alike, some in unusual ways, and some wrong."""
    chance, batch, jobs, files = random.Random(seed), Batch("b"), [], []

    def file(n, rare):
        path = chance.choice(PATHS).format(n)
        others = [Path(path), Text(path), File(path, suffixes=[".a", ""]), [path, f"x{n}"], *rare]
        return chance.choice([path] * 20 + others + [File(path, optional=True), {"k": path}])

    for n in range(400):
        earlier = chance.sample(files, min(len(files), 3))
        job = batch.shell(
            chance.choice(["cat"] * 9 + ["sort", " "]),
            name=chance.choice([None] * 12 + [f"a/{n}"] * 6 + [f"b/{n}", "", "a/\n"]),
            inputs={"i": file(-n, [*earlier * 3, File(None, optional=True)])},
            outputs={"o": file(n, [Temp("t"), Temp("d/")]), "p": f"p/{n}"},
            params={chance.choice(["v"] * 20 + ["PATH", "i"]): chance.choice(PARAMS)},
            after=chance.choice([()] * 20 + [jobs[-1:], jobs[-2:]]),
            log=chance.choice([None] * 20 + [f"logs/{n}"]),
            **chance.choice([{}] * 20 + [{"cpu": 2}, {"cpu": "many"}]),
        )
        jobs.append(job)
        files += [job[v.name] for v in job._spec.outputs]
        value = chance.choice([n, n, n / 3, str(n), [n], None, "\udc80", b"x" * 5000])
        jobs.append(batch.python(round, value, params=chance.choice([{}, {"ndigits": n}])))
    return batch, [repr(file) for file in files]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_packed_jobs_have_the_specs_outputs_and_faults_of_whole_ones(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = []
    for first in (10**6, 0):
        monkeypatch.setattr(specs, "FIRST_PACKED", first)
        batch, outputs = written(seed)
        table = batch._drafter.specs
        assert list(table) == [table[job] for job in range(len(table))]
        paths = [table.output_paths(job) for job in range(len(table))]
        marks = [spec.call.parts is NO_PARTS for spec in table if spec.call]
        found.append((list(table), paths, marks, outputs, batch._drafter.faults))
    for whole, packed in zip(*found, strict=True):
        assert whole == packed
    assert sum(kind.name != name for kind, name in zip(table.kinds, table.names, strict=True)) > 300


def test_packing_knows_every_field():
    """A new field must go into a kind's key or into its row. Otherwise jobs would share its value."""
    counts = [len(each.__struct_fields__) for each in (FileSpec, Variable, Call, JobSpec)]
    assert counts == [5, 4, 12, 15]


@pytest.mark.slow
def test_packed_jobs_run_in_order_and_are_reused_as_whole_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def chain():
        batch, link = Batch("b"), "0"
        for n in range(1, 5):
            made = {"o": f"out/{n}"}
            link = batch.shell(
                '(cat "$i"; echo "$n") > "$o"', inputs={"i": link}, outputs=made, params={"n": n}
            )["o"]
        return batch, [batch.python(pow, n, 2) for n in range(3)]

    Path("0").write_text("0\n")
    monkeypatch.setattr(specs, "FIRST_PACKED", 0)
    batch, calls = chain()
    assert {job.why for job in batch.run(dry_run=True).jobs} == {"it has not succeeded before"}
    assert batch.run().counts == {"succeeded": 7}
    assert Path("out/4").read_text().split() == list("01234")
    assert [call.result() for call in calls] == [0, 1, 4]
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    assert chain()[0].run().counts == {"reused": 7}


def test_two_packed_jobs_cannot_share_an_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(specs, "FIRST_PACKED", 0)
    batch = Batch("b")
    for path in ("a", "b", "c", "b"):
        batch.shell("true", outputs={"o": path})
    with pytest.raises(InvalidInput, match='job "b#2": output "b" is also an output of job "b"'):
        batch.run(dry_run=True)
