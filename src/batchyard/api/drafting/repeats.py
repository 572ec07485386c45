"""The quick way to add a script that is like an earlier one, as most of a large batch's are."""

import re
from typing import Any

from batchyard.core.spec import FileSpec, JobSpec
from batchyard.core.specs import Texts

from ..job import Output

_MOST_KINDS = 1000
_is_normal = re.compile(r"(?:\w[^/:\0]*+/)*+\w[^/:\0]*+").fullmatch
"""Whether ASCII text is the path of a file in the project, spelt as a spec would spell it."""


class Repeats:
    """Knows the kinds of plain jobs that have passed all checks.

    A job is plain if each of its variables is one value that needs no more reading: the normal
    path of a file, such an output of another job, a whole number, or ASCII text. All that is left
    to check depends only on its script, its options and the names of its variables.
    """

    def __init__(self, batch: object) -> None:
        self._batch = batch
        self.kinds: dict[tuple[object, ...], JobSpec] = {}
        """By script, options, place, whether it has no name, and the names of its variables."""

    def remember(self, key: tuple[object, ...], kind: JobSpec) -> None:
        if len(self.kinds) >= _MOST_KINDS:
            self.kinds.clear()
        self.kinds[key] = kind

    def texts(self, inputs: Any, outputs: Any, params: Any) -> Texts | None:
        """The values of a job's variables, if it is plain."""
        texts: Texts = ([], [], [])
        made, read, given = texts
        if type(inputs) is not dict or type(outputs) is not dict or type(params) is not dict:
            return None
        for value in outputs.values():
            if not (type(value) is str and value.isascii() and _is_normal(value)):
                return None
            made.append(value)
        for value in inputs.values():
            if type(value) is Output and value._job._batch is self._batch:
                file, value = value._file, value._file.path
                if file != FileSpec(value):
                    return None
            elif not (type(value) is str and value.isascii() and _is_normal(value)):
                return None
            read.append(value)
        for value in params.values():
            if type(value) is int and value.bit_length() < 64:
                value = str(value)
            elif not (type(value) is str and value.isascii() and "\0" not in value):
                return None
            given.append(value)
        return texts
