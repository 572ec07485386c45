"""Names a callable in a way that survives edits of its code, so that its jobs keep their names."""

import functools
from types import FunctionType, ModuleType
from typing import Any

from batchyard.runtime.pickles.pickling import home_of
from batchyard.runtime.pickles.references import module_label
from batchyard.snapshot.code_blobs import Packer
from batchyard.snapshot.objects.guards import MISSING, contents
from batchyard.snapshot.objects.sizes import CODE
from batchyard.snapshot.objects.values import Hasher, token


def label_of(function: Any) -> str:
    """A callable's short name.

    >>> label_of(functools.partial(max, 1)), label_of(lambda: 1)
    ('max', 'lambda')
    """
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return (name if isinstance(name, str) else type(function).__name__).strip("<>")


def identity_of(function: object, packer: Packer) -> str:
    """A digest of a callable's name and of the values bound to it."""

    def special(value: Any) -> bytes | None:
        if known := packer.digest_if_shared(value):
            return token(known)
        if isinstance(value, ModuleType):
            return token("module", value.__name__)
        if not isinstance(value, CODE):
            return None
        fields: list[object] = [module_label(value), value.__qualname__]
        if isinstance(value, FunctionType) and not home_of(value):
            cells = (contents(cell) for cell in value.__closure__ or ())
            fields += [cell for cell in cells if cell is not MISSING]
            if value.__name__ == "<lambda>":
                fields.append(packer.library.read(value.__code__)[1])
            if "<" in value.__qualname__:
                fields += [value.__defaults__, value.__kwdefaults__]
        return hasher.value(fields)

    hasher = Hasher(packer.library.root, special)
    return token(hasher.value(function))[1:].hex()
