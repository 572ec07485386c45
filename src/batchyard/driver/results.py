"""Stores the blobs of Python calls in the workdir, and loads their results from it."""

import io
from binascii import a2b_base64
from typing import TYPE_CHECKING

from batchyard.core.call import Blob, Keys, spelt
from batchyard.core.fingerprint import digest
from batchyard.core.report import Report
from batchyard.core.states import State
from batchyard.journal.layout import Layout
from batchyard.runtime.base import files

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Result


def store_blob(layout: Layout, blob: Blob) -> None:
    path = files.blob_path(layout.blobs, blob.key)
    try:
        # An existing blob may have been cut short by a power loss.
        with open(path, "rb") as file:
            if all(file.read(len(chunk)) == chunk for chunk in blob.chunks()) and not file.read(1):
                return
    except FileNotFoundError:
        pass
    files.write_whole(path, blob.chunks())


def unloadable(report: Report, cause: str) -> str:
    """Explains that the stored result of a job does not load, and what to do about it."""
    start = f'the stored result of job "{report.name}" cannot be loaded ({cause})'
    if report.state is not State.REUSED:
        return f"{start}; install what it needs where it is loaded, or have it return plain data"
    since = f", and {report.why}" if report.why else ""
    return (
        f"{start}. It was made in an earlier run{since}; make it anew with "
        f"run(force={report.name!r}) or --force, or restore what it needs"
    )


def load_result(layout: Layout, result: "Result") -> object:
    from batchyard.runtime.pickles.loading import load_value

    if "data" in result:
        return load_value(a2b_base64(result["data"]))
    with open(files.blob_path(layout.blobs, result["digest"]), "rb") as file:
        return load_value(file.read())


class PartDigests:
    """Digests of the parts of results that jobs take. It keeps the last result that it loaded."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._loaded: tuple[str, object] = ("", None)
        self._known: dict[tuple[str, str], str] = {}

    def digest(self, result: "Result", keys: Keys) -> str:
        """Where a part cannot be judged alone, the whole result counts."""
        known = result["digest"], spelt(keys)
        if known not in self._known:
            self._known[known] = digest((known[1], self._of_part(result, keys) or known[0]))
        return self._known[known]

    def _of_part(self, result: "Result", keys: Keys) -> str:
        from batchyard.runtime.pickles.results import part_of
        from batchyard.snapshot.objects.values import digest_of_data

        try:
            if self._loaded[0] != result["digest"]:
                self._loaded = result["digest"], load_result(self._layout, result)
            return digest_of_data(part_of(self._loaded[1], keys), self._layout.root)
        except Exception:  # noqa: BLE001 (the job that reads it may have packages that we lack)
            return ""


def code_in_result(layout: Layout, result: "Result") -> int | None:
    """How much of the user's code a result refers to, as `runtime.pickles.results.code_in` has it."""
    from batchyard.runtime.pickles.results import code_in

    if "data" in result:
        return code_in(io.BytesIO(a2b_base64(result["data"])))
    try:
        with open(files.blob_path(layout.blobs, result["digest"]), "rb") as file:
            return code_in(file)
    except FileNotFoundError:
        return None  # The job that reads it will say so.
