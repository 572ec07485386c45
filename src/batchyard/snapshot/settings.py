"""Picks the values of imported modules that go to a job, since the script may have changed them.

A job imports the user's modules itself, and `runtime.pickles.settings` then merges these values in.
"""

import ast
import logging
import os
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from batchyard.runtime.pickles.pickling import HEAP_TYPE, home_of
from batchyard.runtime.pickles.references import singleton_name
from batchyard.runtime.pickles.results import Unpickler
from batchyard.runtime.pickles.settings import KEYS, Place, Step, fields_of, place_name
from batchyard.runtime.pickles.untracked import is_user_file
from batchyard.snapshot.objects.guards import MISSING, Guards, contents
from batchyard.snapshot.objects.libraries import NOT_SENT, ValueWriter, is_device, is_generator
from batchyard.snapshot.objects.sizes import CODE, Scale, is_immutable, is_plain
from batchyard.snapshot.source.assignments import Assignments
from batchyard.snapshot.source.bytecode import Chain, Uses
from batchyard.snapshot.source.modules import Module, Modules

_DEEPEST = 6
_READS_VARIABLES = frozenset({"environ", "getenv"})


def is_special(name: str) -> bool:
    """Whether a class's attribute is Python's own, or that of `enum` or `abc`."""
    return (name.startswith("_") and name.endswith("_")) or name == "_abc_impl"


def is_method(value: object) -> bool:
    return hasattr(type(value), "__get__")


def _unwrapped(method: object) -> object:
    if isinstance(method, classmethod | staticmethod | MethodType):
        return method.__func__
    return method.fget if isinstance(method, property) else method


def _is_the_scripts(value: Any) -> bool:
    """Whether this function, class or method was written in the script."""
    value = _unwrapped(value)
    if isinstance(value, FunctionType):
        return value.__globals__ is vars(sys.modules["__main__"])
    return isinstance(value, type) and value.__module__ == "__main__"


class _Trial(ValueWriter):
    """Pickles a value to see whether that can be done, and what is in it."""

    def __init__(self, handles: tuple[type, ...], large: list[object]) -> None:
        super().__init__()
        self._handles = handles
        self._large = {id(each): each for each in large}
        self.has_script_code = self.has_device = self.has_closure = False
        self.is_best_made = False
        """Whether a copy would be worse than what the job's own import makes, at any size."""

    def load(self) -> None:
        """Load what was pickled, which a class with `__getattr__` often prevents."""
        reader = Unpickler(self.file.getvalue(), {}, by_name=False)
        reader.persistent_load = self._large.__getitem__  # type: ignore[method-assign]
        reader.load()

    def persistent_id(self, value: object) -> int | None:
        return id(value) if id(value) in self._large else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._handles):
            raise TypeError("it belongs to the batch")
        if _is_the_scripts(value):
            self.has_script_code = True
        elif isinstance(value, type | FunctionType) and not home_of(value):
            # A copy of such a class or closure would not be the one that the module uses.
            if isinstance(value, FunctionType):
                self.has_closure = True
            else:
                self.is_best_made |= bool(value.__flags__ & HEAP_TYPE)
        elif hasattr(type(value), "__del__"):
            self.is_best_made = True  # A copy would clean up what the original still needs.
        elif is_device(value) or (is_generator(value) and not singleton_name(value)):
            self.is_best_made = True
            self.has_device |= is_device(value)
        return super().reducer_override(value)


class Settings:
    """The values to send, by their places. Those that the script changes are passed to `count`."""

    def __init__(
        self,
        scale: Scale,
        guards: Guards,
        handles: tuple[type, ...],
        count: Callable[[str, object], None],
        modules: Modules,
    ) -> None:
        self._scale = scale
        self._guards = guards
        self._handles = handles
        self._count = count
        self._script = Assignments(modules)
        self._offered: set[Place] = set()
        self.values: dict[Place, object] = {}
        self.modules: set[str] = set()
        """The modules whose live values count. The job imports them first."""
        self.warnings: list[str] = []

    def variable(self, module: Module, name: str, value: object) -> None:
        """A global of a module."""
        self.modules.add(module.name)
        place = module.name, (name,)
        if is_plain(value) and not self._scale.large_in(value):
            self._send(place, value)
            return
        is_assigned = self._script.assigns(module, sys.modules[module.name], name)
        statements = module.binders.get(name, [])
        if len(statements) == 1 and statements[0].is_definition:
            is_assigned |= not _could_define(statements[0].node, value, module)
        elif statements and all(each.is_import for each in statements):
            if isinstance(value, CODE) and not (is_assigned or _is_the_scripts(value)):
                return
        if not _is_defined_as(value, module, name):
            self._offer(module, place, value, is_assigned)
        if isinstance(value, FunctionType) and is_user_file(value.__code__.co_filename):
            if place not in self.values:
                self._function(module, place, value)

    def edited(self, module: Module, name: str) -> None:
        """A global of a module whose file is newer than what the script imported."""
        loaded = sys.modules[module.name]
        self.warnings.append(
            f'the module "{module.name}" was edited after it was imported; jobs run the file as it '
            "is now, with only those changes to its values that are written in the script"
        )
        self._guards.binding(vars(loaded), name)
        if (value := vars(loaded).get(name, MISSING)) is not MISSING:
            is_assigned = self._script.assigns(module, loaded, name)
            if is_assigned or self._script.changes(module, name, value):
                self.modules.add(module.name)
                if is_assigned or not isinstance(value, CODE):
                    self._offer(module, (module.name, (name,)), value, is_assigned=True)
                elif isinstance(value, type):
                    self.attributes(module, value, only_assigned=True)

    def attributes(self, module: Module, cls: type, *, only_assigned: bool = False) -> None:
        """The attributes of a module's class, and the methods that the script has replaced."""
        self.modules.add(module.name)
        self._guards.namespace(vars(cls))
        for name, value in list(vars(cls).items()):
            place = module.name, (*cls.__qualname__.split("."), name)
            is_assigned = self._script.assigns(module, cls, name)
            if is_special(name) or is_method(value):
                function = _unwrapped(value)
                if isinstance(function, FunctionType):
                    self._guards.function(function)
                if _is_the_scripts(value) or (is_assigned and _is_foreign(function, cls, name)):
                    self._offer(module, place, value, is_assigned=True)
            elif type(value) is not cls and (is_assigned or not only_assigned):
                self._offer(module, place, value, is_assigned)

    def installed(self, module: ModuleType, chain: Chain) -> None:
        """An attribute of an installed module, which the script may have replaced."""
        holder: object = module
        for length, name in enumerate(chain, 1):
            namespace = getattr(holder, "__dict__", {})
            if not isinstance(holder, ModuleType | type) or name not in namespace:
                return
            value = namespace[name]
            if _is_the_scripts(value) or self._script.assigns(None, holder, name, surely=True):
                if (module.__name__, name) not in _OF_THE_PROCESS:
                    self._guards.binding(namespace, name)
                    self.modules.add(module.__name__)
                    self._offer(None, (module.__name__, chain[:length]), value, is_assigned=True)
                return
            holder = value

    def installed_class(self, home: ModuleType, cls: type) -> None:
        """The attributes of an installed class that the script has replaced."""
        for name in sorted(self._script.attributes & vars(cls).keys()):
            self.installed(home, (*cls.__qualname__.split("."), name))

    def changed_modules(self) -> list[str]:
        """The user's modules whose settings a job needs if it imports them by a computed name."""
        return self._script.changed_modules()

    def warn_of_libraries(self, code: list[Uses]) -> None:
        """Name the script's settings that stay behind, if `code` needs and does not make them."""
        loaded = sorted(NOT_SENT.keys() & sys.modules.keys())
        names = {n for u in code for chain in u.globals | u.locals for n in chain} if loaded else ()
        for library in loaded:
            readers, setters = map(str.split, NOT_SENT[library])
            for setter in setters if any(reader in names for reader in readers) else ():
                words = setter.split(".")
                if not all(word in names for word in words) and self._script.itself_mentions(words):
                    self.warnings.append(
                        f"the script uses {setter}, and such settings of {library} are not sent to "
                        "jobs; make them inside the function, or at the top of a module that it uses"
                    )

    def environment(self, code: list[Uses]) -> dict[str, str | None]:
        """The variables that the script sets and `code` reads. A job inherits them, at `run()`."""
        readers = (
            u for u in code if any(not _READS_VARIABLES.isdisjoint(c) for c in u.globals | u.locals)
        )
        names = self._script.variables({text for uses in readers for text in uses.texts})
        for name in names:
            self._guards.answer(partial(os.environ.get, name), os.environ.get(name))
        return {name: os.environ.get(name) for name in names}

    def _function(self, module: Module, place: Place, function: FunctionType) -> None:
        """The state that a function keeps: mutable defaults, closure variables and attributes."""
        self._guards.function(function)
        is_changed = self._script.changes(module, str(place[1][-1]), function)
        held: list[tuple[tuple[Step, ...], object]] = [
            (("__closure__", (index,), "cell_contents"), contents(cell))
            for index, cell in enumerate(function.__closure__ or ())
        ]
        held += [((name,), item) for name, item in vars(function).items() if not is_special(name)]
        for name in ("__defaults__", "__kwdefaults__"):
            if is_changed or not is_immutable(getattr(function, name)):
                held.append(((name,), getattr(function, name)))
        statements = module.binders.get(str(place[1][-1]), [])
        is_computed = any(each.calls and not each.is_definition for each in statements)
        for steps, value in held:
            if value is not MISSING and not isinstance(value, CODE):
                self._offer(module, (place[0], place[1] + steps), value, False, is_changed)
                if is_computed and steps[0] in vars(function):
                    self._count(place_name((place[0], place[1] + steps)), value)

    def _offer(
        self,
        module: Module | None,
        place: Place,
        value: Any,
        is_assigned: bool,
        is_changed: bool = False,
    ) -> None:
        """Send `value` or as much of it as can go, and warn if a change of the script's cannot."""
        if place in self._offered or isinstance(value, logging.Logger):
            return
        self._offered.add(place)
        name = place[1][-1] if isinstance(place[1][-1], str) else ""
        large = self._scale.large_in(value)
        if name and not is_immutable(value) and not isinstance(value, CODE):
            is_changed |= self._script.changes(module, name, value)
        trial, error = _Trial(self._handles, large), None
        try:
            trial.dump(value)
            if not (large or trial.has_closure or trial.is_best_made):
                trial.load()
        except Exception as cause:  # noqa: BLE001 - a value's own __reduce__ may raise anything
            error = cause
        is_changed = (is_changed and not is_generator(value)) or trial.has_script_code
        parts = [] if is_assigned or len(place[1]) > _DEEPEST else list(_parts(value))
        is_large = any(part is value for part in large)
        is_wanted = is_assigned or not (large or trial.has_closure or trial.is_best_made)
        is_wanted |= is_changed and (is_large or not parts or type(value) in (dict, list))
        if not is_wanted and (is_large or not (parts or trial.is_best_made)):
            if large or not callable(value):
                is_wanted = self._script.gets_hold_of(module, place[1], surely=not large)
        if is_wanted and not error:
            self._send(place, value)
            if is_assigned or is_changed:
                self._count(place_name(place), value)
        elif parts and not is_large:
            self._guards.parts(lambda: list(_parts(value)))
            if type(value) in (dict, list) and len(parts) == len(value) and not trial.has_device:
                keys = tuple(step[0] for step, _ in parts)
                self.values[place[0], (*place[1], KEYS)] = keys
            for step, part in parts:
                is_set = isinstance(step, str) and self._script.assigns(module, value, step)
                inherits = is_changed and not (isinstance(step, str) and error and _fails(part))
                if is_set or not hasattr(type(value), "__del__"):
                    self._offer(module, (place[0], (*place[1], step)), part, is_set, inherits)
        elif error and (is_assigned or is_changed):
            self.warnings.append(
                f"the script changes {place_name(place)}, a {type(value).__name__} that cannot be "
                f"sent to a job ({error}); jobs get it as the import makes it, so set it inside "
                "the function"
            )

    def _send(self, place: Place, value: object) -> None:
        self.values[place] = value
        self._guards.state(value)


_OF_THE_PROCESS = frozenset(
    ("sys", name) for name in ("stdin", "stdout", "stderr", "argv", "path", "excepthook")
)


def _fails(value: object) -> bool:
    try:
        ValueWriter().dump(value)
    except Exception:  # noqa: BLE001 - a value's own __reduce__ may raise anything
        return True
    return False


def _is_step(key: object) -> bool:
    return is_immutable(key) or (isinstance(key, Enum) and bool(home_of(type(key))))


def _parts(value: Any) -> Iterator[tuple[Step, object]]:
    if type(value) is dict:
        yield from (((key,), item) for key, item in value.items() if _is_step(key))
    elif type(value) is list:
        yield from (((index,), item) for index, item in enumerate(value))
    else:
        yield from (fields_of(value) or {}).items()


def _is_defined_as(value: Any, module: Module, name: str) -> bool:
    """Whether the job's import gives this very class or function that name."""
    if not isinstance(value, CODE) or isinstance(value, ModuleType):
        return False
    return value.__qualname__ == name and home_of(value) is sys.modules[module.name]


def _could_define(node: Any, value: Any, module: Module) -> bool:
    """Whether the `def` or `class` statement may have made `value`."""
    if node.decorator_list:
        return True
    if isinstance(node, ast.ClassDef):
        return isinstance(value, type) and value.__name__ == node.name
    code = value.__code__ if isinstance(value, FunctionType) else None
    return bool(code and code.co_name == node.name and value.__globals__["__name__"] == module.name)


def _is_foreign(function: object, cls: type, name: str) -> bool:
    """Whether a method was written somewhere other than in its class."""
    return (
        callable(function) and getattr(function, "__qualname__", "") != f"{cls.__qualname__}.{name}"
    )
