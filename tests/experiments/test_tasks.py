"""`batch.task`, and `job.value` as a stand-in for a result or a part of one."""

import inspect
import json

import pytest

from batchyard import Batch, BatchyardError, InvalidInput


def test_a_task_has_its_functions_signature_and_default_names(project):
    def wait(time, name="a"): ...

    task = Batch("b").task(wait, time="1m")
    assert inspect.signature(task) == inspect.signature(wait)
    other = Batch("b").python(wait, 3, params={"name": "x"}, time="1m")
    assert task(3, name="x").name == other.name


def test_a_slip_in_a_task_names_the_line_of_the_call(project):
    batch = Batch("b")
    batch.task(lambda x: x).options(name="one", cpus=2)(y=1)
    with pytest.raises(
        InvalidInput, match=r'(?s)test_tasks.py, line \d+: job "one".*"cpu".*called'
    ):
        batch.run()


def test_an_argument_among_a_tasks_options_is_sent_to_the_call(project):
    batch = Batch("b")
    batch.task(lambda lr=1: lr, lr=2)()
    with pytest.raises(InvalidInput, match="arguments go in the call"):
        batch.run()


@pytest.mark.parametrize(
    "use", ["bool(v)", "v > 1", "v == 1", "f'{v}'", "str(v[0])", "1 + v", "[*v]", "v.loss", "v[1:]"]
)
def test_a_value_cannot_be_used_as_the_result(project, use):
    value = Batch("b").task(abs).options(name="one")(1).value
    with pytest.raises(BatchyardError, match=r'of "one">.*; pass'):
        eval(use, {"v": value})


@pytest.mark.slow
def test_options_and_arguments_never_meet(project):
    def write(time, name, self, out):
        out.write_text(f"{time} {name} {self}")

    batch = Batch("b")
    first = batch.shell("true")
    task = batch.task(write, time="1m").options(after=iter([first]))
    job = task.options(name="w", outputs={"out": "a.txt"})(time=3, name="x", self=1)
    batch.run(quiet=True)
    assert (job.name, project.read("a.txt")) == ("w", "3 x 1")


PARTS = """
    import json, sys
    from batchyard import Batch

    class Model:
        size = int(sys.argv[1])

    def split(n):
        return {"train": {"a", "b", "c", "d"}, "test": [0, n], "model": Model()}

    batch = Batch("b")
    value = batch.task(split).options(name="split")(int(sys.argv[1])).value
    def add(name, function, *args):
        batch.task(function).options(name=name, allow_failure=True)(*args)
    add("train", sorted, value["train"])
    add("test", sum, [value["test"][0], value["test"][-1]])
    add("model", lambda model: isinstance(model, Model) and model.size, value["model"])
    add("sized", lambda model: model.size, value["model"])
    add("chosen", lambda part: part, value["test"][int(sys.argv[1]) - 1])
    add("absent", print, value["tset"])
    batch.shell('echo "$n"', params={"n": value["test"][0]}, name="script")
    jobs = batch.run(quiet=True).jobs
    print(json.dumps({
        job.name: [job.state, job.log("stderr") if job.reason else job.log() or job.result()]
        for job in jobs[1:]
    }))
"""


@pytest.mark.slow
def test_a_reader_of_a_part_reruns_only_when_that_part_changes(project):
    project.write("main.py", PARTS)
    project.python("main.py", "1", env={"PYTHONHASHSEED": "1"})
    jobs = json.loads(project.python("main.py", "2", env={"PYTHONHASHSEED": "2"}).stdout)
    assert "takes ['tset'] of another job's result" in jobs.pop("absent")[1]
    assert jobs == {
        "train": ["reused", ["a", "b", "c", "d"]],
        "test": ["succeeded", 2],
        "model": ["succeeded", 2],
        "sized": ["succeeded", 2],
        "chosen": ["succeeded", 2],
        "script": ["reused", "0\n"],
    }


@pytest.mark.slow
def test_a_part_of_a_failed_job_is_left_out_of_a_list(project):
    batch = Batch("b")
    invert = batch.task(lambda x: {"y": 1 / x}, allow_failure=True)
    both = batch.task(list)([invert(x).value["y"] for x in (0, 2)])
    batch.run(quiet=True)
    assert both.result() == [0.5]
