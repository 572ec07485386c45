"""Large arrays on their way to a job: not copied in memory, and with the digests they always had."""

import errno
import hashlib
import os
import pickle
import tracemalloc

import numpy as np
import pytest

from batchyard.snapshot.objects import libraries
from batchyard.snapshot.objects.values import Hasher
from batchyard.snapshot.serializer import Serializer

GRID = np.arange(240_000.0).reshape(400, 600)
ARRAYS = {
    "rows": GRID,
    "columns": np.asfortranarray(GRID),
    "strided": GRID[::-1, ::2],
    "permuted": GRID.reshape(40, 60, 100).transpose(1, 0, 2),
    "big-endian": GRID.astype(">i4")[:, ::2],
    "dates": GRID.astype("datetime64[s]"),
    "texts": np.array(["abc", "d"] * 50_000),
    "broadcast": np.broadcast_to(1.5, (300, 300)),
}


def serialize(value):
    serializer = Serializer("/project", lambda handle: None, ())
    return serializer, serializer.serialize(print, (value,), {})


def stored(call):
    blob = max(call.shared, key=lambda blob: len(blob.data))
    data = b"".join(blob.chunks())
    assert blob.key == hashlib.sha256(data).hexdigest()
    return pickle.loads(data)


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_has_the_digest_of_its_whole_copy_and_arrives_equal(name, monkeypatch):
    array = ARRAYS[name]
    assert isinstance(libraries.reduce_for_hashing(array)[2][-1], libraries.ArrayBytes)
    in_chunks = Hasher("/project").value(array)
    assert np.array_equal(stored(serialize(array)[1]), array)
    monkeypatch.setattr(libraries, "_CHUNK", array.nbytes)
    assert Hasher("/project").value(array) == in_chunks


def test_an_array_is_taken_and_compared_without_a_copy_in_memory():
    array = np.arange(2_000_000.0)
    tracemalloc.start()
    try:
        serializer, call = serialize(array)
        array[-1] = 0
        (fault,) = serializer.finish()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "was changed" in fault
    assert peak < array.nbytes / 2
    assert stored(call)[-1] == 1_999_999


def test_a_full_temporary_folder_loses_nothing(monkeypatch):
    pwrite, room = os.pwrite, iter([1 << 30, 1000])

    def fill(descriptor, data, offset):
        if size := next(room, 0):
            return pwrite(descriptor, data[:size], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", fill)
    value = [str(n) * 20 for n in range(20_000)]
    assert stored(serialize(value)[1]) == value


def test_a_text_is_found_across_the_chunks_of_a_stored_value():
    _, call = serialize(bytes((1 << 20) - 3) + b"BATCHYARD_JOB")
    assert any(b"BATCHYARD_JOB" in blob.data for blob in call.shared)
    assert not any(b"BATCHYARD_TRY" in blob.data for blob in call.shared)
