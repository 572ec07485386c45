"""Arguments: their digests, the jobs among them, and the large values that they share."""

import collections
import datetime
import decimal
import functools
import hashlib
import io
import pickle
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from batchyard.core.call import Need
from batchyard.core.spec import ResultOf
from batchyard.runtime.pickles.loading import CallLoader, dump_exception, dump_result, load_value
from batchyard.snapshot.serializer import Serializer


class Handle:
    def __init__(self, job):
        self.job = job


def job_of(handle):
    if handle.job is None:
        raise ValueError("a shell job has no return value")
    return ResultOf(handle.job)


def new_serializer(root="/project", **options):
    return Serializer(root, job_of, (Handle,), **options)


def digest(value, root="/project"):
    return new_serializer(root).serialize(print, (value,), {}).digest


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    blobs = {}
    loader = CallLoader(lambda key: io.BytesIO(blobs[key]), "/project")

    def load(call, results=()):
        for blob in (call.function.blob, *call.function.shared, *call.shared):
            blobs[blob.key] = b"".join(blob.chunks())
            assert blob.key == hashlib.sha256(blobs[blob.key]).hexdigest()
        return loader.open(call.function.blob.key, call.arguments, list(results))

    return load


def distinct_values():
    ring, longer_ring = [], [[], 1]
    ring.append(ring)
    longer_ring[0].append(longer_ring)
    return [
        *(1, 1.0, True, "1", b"1", bytearray(b"1"), None, 0.0, -0.0, 10**5000, "\ud800"),
        *([1], (1,), {1}, frozenset({1}), {1: 1}, [[1], 2], [[1, 2]], collections.deque([1])),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.OrderedDict(a=1, b=2)),
        *(Path("a"), "a", Path("/project/a"), "/project/a", "/projects/a", "/a"),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros(4, "int64"), np.ones(4), np.float64(1)),
        *(np.zeros(10_000), np.arange(10_000.0), "x" * 70_000, "x" * 70_001),
        *(re.compile("a"), re.compile("a", re.I), datetime.date(2020, 1, 1), decimal.Decimal(1)),
        *(ring, longer_ring, min, max, int, str.upper, functools.partial(max, 1), range(3)),
    ]


def test_values_that_differ_in_content_type_or_order_have_different_digests():
    digests = [digest(value) for value in distinct_values()]
    assert len(set(digests)) == len(digests)
    assert digests == [digest(value) for value in distinct_values()]


def test_identity_and_interning_do_not_count():
    text, row = "some text", [1]
    assert digest([text, text]) == digest([text, " ".join(["some", "text"])])
    assert digest([row, row, {2}]) == digest([[1], [1], {2}])
    assert digest({0, 8}) == digest({8, 0})


@pytest.mark.parametrize("kind", [str, Path, lambda path: {path}])
def test_paths_count_from_the_project_folder(kind):
    assert digest(kind("/old/data"), "/old") == digest(kind("/new/data"), "/new")
    assert digest(kind("/old/data"), "/old") != digest(kind("/old/data"), "/new")


def test_values_are_taken_when_the_job_is_added(load):
    serializer, settings, calls = new_serializer(), {}, []
    for n in range(3):
        settings["n"] = n
        calls.append(
            serializer.serialize(lambda given, k=n: (given, settings, n, k), (settings,), {})  # noqa: B023
        )
    for n, call in enumerate(calls):
        function, args, _ = load(call)
        assert function(*args) == ({"n": n}, {"n": n}, n, n)
    assert len({call.function.digest for call in calls}) == 3


def test_the_same_function_is_frozen_once():
    serializer = new_serializer()
    first, second = (serializer.serialize(job_of, (n,), {}) for n in range(2))
    assert first.function is second.function
    assert first.digest != second.digest


def adder(n):
    return lambda x: x + n


@pytest.mark.parametrize("make", [adder, lambda n: functools.partial(max, n)])
def test_closures_and_partials_share_a_blob_but_not_an_identity(make, load):
    serializer = new_serializer()
    one, two = (serializer.serialize(make(n), (0,), {}) for n in (1, 2))
    assert one.function.blob is two.function.blob
    assert one.function.identity != two.function.identity
    assert two.function.digest == new_serializer().serialize(make(2), (0,), {}).function.digest
    assert two.function.digest != one.function.digest
    function, args, _ = load(two)
    assert function(*args) == 2


def test_closures_keep_sharing_a_nonlocal_variable(load):
    count = 0

    def bump():
        nonlocal count
        count += 1

    def job():
        bump()
        return count

    call = new_serializer().serialize(job, (), {})
    assert [load(call)[0]() for _ in range(2)] == [1, 1]


def test_jobs_stand_for_their_results_and_failed_ones_are_left_out(load):
    a, b, c = Handle(7), Handle(8), Handle(9)
    call = new_serializer().serialize(print, ([a, b, a, 0], (c,)), {"by": {"a": a, "b": b, "c": c}})
    assert call.needs == (Need(7, True), Need(8, True), Need(9, False))
    _, args, params = load(call, [None, dump_result("B"), None])
    assert (args, params) == ((["B", 0], (None,)), {"by": {"b": "B"}})


def test_a_job_given_directly_or_as_an_attribute_is_not_listed():
    serializer = new_serializer()
    assert serializer.serialize(print, (), {"x": Handle(1)}).needs == (Need(1, False),)
    holder = collections.UserList()
    holder.job = Handle(1)
    assert serializer.serialize(print, (holder,), {}).needs == (Need(1, False),)


def test_a_need_counts_by_its_place():
    assert digest([Handle(1), Handle(2)]) == digest([Handle(5), Handle(3)])
    assert digest([Handle(1), Handle(2)]) != digest([Handle(1), Handle(1)])


def test_a_long_list_of_jobs_is_gathered(load):
    call = new_serializer().serialize(print, ([Handle(n) for n in range(9000)],), {})
    assert load(call, map(dump_result, range(9000)))[1] == (list(range(9000)),)


def test_the_refusal_of_a_handle_passes_unchanged():
    with pytest.raises(ValueError, match=r"^a shell job has no return value$"):
        digest([Handle(None)])


def test_a_job_in_a_closure_is_refused():
    earlier = [Handle(1)]
    with pytest.raises(ValueError, match=r"uses earlier\[0\].*as an argument"):
        new_serializer().serialize(lambda: earlier, (), {})


def test_a_value_that_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"^state\['guard'\] is a lock"):
        new_serializer().serialize(print, (Handle(1),), {"state": {"n": Handle(2), "guard": lock}})
    with pytest.raises(ValueError, match=r"^lock is a lock"):
        new_serializer().serialize(lambda: lock, (), {})


def test_a_large_value_is_pickled_once_wherever_it_stands():
    serializer, table = new_serializer(), np.arange(20_000)
    holder = collections.UserDict(table=table)
    calls = [serializer.serialize(print, (v,), {}) for v in (table, {"t": table, "n": 1}, holder)]
    blobs = [call.shared[0] for call in calls]
    blobs.append(serializer.serialize(lambda: table, (), {}).function.shared[0])
    assert all(blob is blobs[0] for blob in blobs)
    assert all(len(call.arguments) < 1000 for call in calls)
    assert serializer.finish() == []


def test_a_large_value_that_changed_is_a_fault_and_is_read_anew_afterwards():
    serializer, table = new_serializer(), list(range(20_000))
    before = serializer.serialize(print, (), {"table": table})
    table[5] = -1
    [fault] = serializer.finish()
    assert "list (argument table)" in fault
    assert "copy" in fault
    assert serializer.serialize(print, (), {"table": table}).digest != before.digest
    assert serializer.finish() == []


def test_each_call_has_its_own_copy_of_each_large_value(load):
    one, other = [0] * 20_000, [0] * 20_000
    call = new_serializer().serialize(print, (one, other, one), {})
    assert sum(len(blob.data) > 20_000 for blob in call.shared) == 1
    first = load(call)[1]
    first[0][0] = 1
    assert [table[0] for table in (*first, *load(call)[1])] == [1, 0, 1, 0, 0, 0]


def test_without_hashing_a_large_value_may_change_between_calls(load):
    serializer, table, calls = new_serializer(hashing=False), [0] * 20_000, []
    for n in (1, 1, 2):
        table[0] = n
        calls.append(serializer.serialize(lambda given: (given[0], table[0]), (table,), {}))
    assert calls[0].shared[-1] is calls[1].shared[-1]
    assert [fn(*args) for fn, args, _ in map(load, calls)] == [(1, 1), (1, 1), (2, 2)]


def test_a_value_with_no_canonical_form_turns_reuse_off():
    class OnlyNewPickles:
        def __reduce_ex__(self, protocol):
            if protocol < 5:
                raise TypeError("needs protocol 5")
            return int, ()

    assert "OnlyNewPickles" in new_serializer().serialize(print, (OnlyNewPickles(),), {}).unstable


def test_a_value_too_deep_to_hash_turns_reuse_off():
    nested = None
    for _ in range(sys.getrecursionlimit() // 3):
        nested = [nested, 1]
    assert "too deeply" in new_serializer().serialize(print, (nested,), {}).unstable


def test_a_result_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match=r"result\['a'\]\[1\] is a lock"):
        dump_result({"a": [1, threading.Lock()]})


def test_an_exception_is_kept_only_if_it_comes_back():
    class NeedsTwo(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} {b}")

    assert load_value(dump_exception(OSError(2, "gone", "x"))).filename == "x"
    assert dump_exception(NeedsTwo(1, 2)) is None
    assert dump_exception(ValueError(threading.Lock())) is None


def test_a_newer_format_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    with pytest.raises(RuntimeError, match="format 99"):
        CallLoader(lambda key: io.BytesIO(pickle.dumps((99,))), "/project").open("key", b"", [])


def test_a_function_is_rebuilt_whole_by_the_standard_library_alone(load):
    def make(limit):
        seen = []

        def down(n: int, step=1, *, scale=2.0) -> list:
            """Counts."""
            seen.append(n)
            return down(n - step) if n > limit[0] else [*seen, re.escape("."), down.unit, unset]

        down.unit, down.__name__ = "m", "renamed"
        if not limit:
            unset = None
        return down

    original = make([0])
    call = new_serializer().serialize(original, (2,), {})
    payload = pickle.loads(call.function.blob.data)[-1]
    assert b"cloudpickle" not in payload
    copy, _, _ = load(call)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__dict__"):
        assert getattr(copy, name) == getattr(original, name)
    assert (copy.__kwdefaults__, copy.__annotations__["n"]) == ({"scale": 2.0}, int)
    assert copy.__globals__["re"] is re
    assert copy.__globals__["__builtins__"]["len"] is len
    with pytest.raises(NameError, match="unset"):
        copy(2)
    cells = dict(zip(copy.__code__.co_freevars, copy.__closure__, strict=True))
    assert (cells["seen"].cell_contents, cells["down"].cell_contents) == ([2, 1, 0], copy)
