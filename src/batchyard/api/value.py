"""`job.value`: stands for a result that is not there yet, and refuses to be used as one."""

from typing import TYPE_CHECKING, NoReturn

from batchyard.core.call import Keys, spelt
from batchyard.core.errors import BatchyardError

if TYPE_CHECKING:
    from .job import Job


class NoValueYet(BatchyardError, TypeError):
    """`job.value` was used as if it were the result."""


class NoAttributeYet(NoValueYet, AttributeError):
    """The same for an attribute, so that `hasattr` still answers."""


def _is_key(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_is_key, key))
    return key is None or type(key) in (str, int, float, bool, bytes)


class Value:
    """A Python job's result, or the part of it that some keys lead to, as another job's argument."""

    __slots__ = ("_job", "_keys")

    def __init__(self, job: "Job[object]", keys: Keys = ()) -> None:
        self._job = job
        self._keys = keys

    def __repr__(self) -> str:
        return f'<result{spelt(self._keys)} of "{self._job.name}">'

    def __hash__(self) -> int:
        return id(self)

    def __getitem__(self, key: object) -> "Value":
        if type(key).__module__ == "numpy" and getattr(key, "shape", None) == ():
            key = key.item()  # type: ignore[attr-defined]
        if not _is_key(key):
            raise NoValueYet(
                f"a part of {self!r} is named by text, a number or a tuple of those, not by "
                f"{key!r:.60}; pass the whole value, and take the part inside the job"
            )
        return Value(self._job, (*self._keys, key))

    def _advice(self, what: str) -> str:
        return (
            f"{self!r} only stands for a result, so {what}; pass it to another job as it is, "
            "or call job.result() for the result itself"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NoAttributeYet(self._advice(f'it has no "{name}"'))


def _refuse(what: str, methods: str) -> None:
    def refuse(self: Value, *args: object, **keywords: object) -> NoReturn:
        raise NoValueYet(self._advice(f"it cannot be {what}"))

    for name in methods.split():
        setattr(Value, f"__{name}__", refuse)


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor"
_refuse("tested", "bool contains")
_refuse("compared", "eq ne lt le gt ge")
_refuse("formatted", "str format")
_refuse("counted or unpacked", "len iter")
_refuse("computed with", f"int float index round neg abs {_OPERATORS}")
_refuse("computed with", " ".join(f"r{name}" for name in _OPERATORS.split()))
