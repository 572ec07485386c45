"""The picklers of functions, classes and large values."""

import marshal
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any

from batchyard.runtime.pickles.pickling import (
    globals_sent,
    name_class,
    reduce_main,
    without_cloudpickle,
)
from batchyard.snapshot.objects.libraries import ValueWriter
from batchyard.snapshot.objects.sizes import CODE
from batchyard.snapshot.objects.values import MARSHAL_VERSION
from batchyard.snapshot.reach import Library


class HandleMet(Exception):
    """A job, an output or a batch stands where it cannot be replaced by a value."""


class Writer(ValueWriter):
    """Pickles code by value, with all the globals that it may use.

    `portable` gives the globals for code that may look up any. Without it, they are left out.
    """

    def __init__(
        self,
        library: Library,
        class_name: Callable[[type], str],
        portable: Callable[[dict[str, Any]], list[str]] | None,
        to: object = None,
    ) -> None:
        super().__init__(to)
        self._library = library
        self._class_name = class_name
        self._portable = portable
        self.code: list[object] = []
        self.files: set[str] = set()
        """Where the functions that it pickled by value were written."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._library.handles):
            raise HandleMet
        if isinstance(value, CodeType):
            # cloudpickle would drop the file's name, which tracebacks need.
            self.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value, MARSHAL_VERSION),)
        if isinstance(value, CODE):
            self.code.append(value)
        if value is sys.modules["__main__"] and self._portable:
            names = self._portable(vars(value))
            return reduce_main(value, {name: vars(value)[name] for name in names})
        return without_cloudpickle(value, super().reducer_override(value))

    def reduce_function(self, function: FunctionType) -> Any:
        reduced = super().reduce_function(function)
        uses, _ = self._library.read(function.__code__)
        namespace = function.__globals__
        # cloudpickle misses the globals that the body of a nested class uses.
        names = sorted({chain[0] for chain in uses.globals} & namespace.keys())
        if uses.any_global and self._portable:
            names += self._portable(namespace)
        sent = globals_sent(reduced)
        sent.update({name: namespace[name] for name in names})
        if uses.own_module and namespace is vars(sys.modules["__main__"]):
            sent["__main_module__"] = sys.modules["__main__"]
        return reduced

    def reduce_class(self, cls: type) -> Any:
        name_class(cls, self._class_name)
        return super().reduce_class(cls)


class LinkingWriter(Writer):
    """Writes a reference in the place of each value whose id is in `links`."""

    links: Mapping[int, object] = {}

    def persistent_id(self, value: object) -> object:
        return self.links.get(id(value))

    def written(self, values: Iterable[object]) -> list[object]:
        """Those of `values` that have been pickled or linked, which a class may have prevented."""
        memo = self.memo.copy()
        return [value for value in values if id(value) in memo or id(value) in self.links]
