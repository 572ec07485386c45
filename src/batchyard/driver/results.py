"""The stored forms of Python values: functions on their way out, results on their way back."""

from binascii import a2b_base64
from typing import TYPE_CHECKING

from batchyard.core.call import Blob
from batchyard.journal.layout import Layout
from batchyard.runtime import files

if TYPE_CHECKING:
    from batchyard.runtime.formats import Result


def store_blob(layout: Layout, blob: Blob) -> None:
    path = files.blob_path(layout.blobs, blob.key)
    try:
        # One that is there may have been cut short by a power loss.
        with open(path, "rb") as file:
            step = 1 << 20
            starts = range(0, len(blob.data) + 1, step)
            if all(file.read(step) == blob.data[start : start + step] for start in starts):
                return
    except FileNotFoundError:
        pass
    files.write_whole(path, blob.data)


def load_result(layout: Layout, result: "Result") -> object:
    from batchyard.runtime.thaw import load_value

    if "data" in result:
        return load_value(a2b_base64(result["data"]))
    with open(files.blob_path(layout.blobs, result["digest"]), "rb") as file:
        return load_value(file.read())
