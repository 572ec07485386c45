"""Walks from a live value to all the user's code and constants that it reaches."""

import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

from batchyard.core.annotations import annotations_of
from batchyard.runtime.pickles.pickling import HEAP_TYPE, CachedFunction, home_of, is_dispatcher
from batchyard.runtime.pickles.references import module_label
from batchyard.runtime.pickles.sources import stamp_of
from batchyard.runtime.pickles.untracked import is_user_file
from batchyard.snapshot.defaults import computed_defaults
from batchyard.snapshot.objects.guards import MISSING, Guards, contents
from batchyard.snapshot.objects.libraries import is_salted
from batchyard.snapshot.objects.sizes import CODE, Scale, is_plain
from batchyard.snapshot.objects.survey import field_tokens
from batchyard.snapshot.objects.values import Hasher, named, token
from batchyard.snapshot.settings import Settings, is_method, is_special
from batchyard.snapshot.source.bytecode import Chain, Uses, bytecode_digest, uses_of
from batchyard.snapshot.source.data_files import DataFile, DataFiles, may_be_read
from batchyard.snapshot.source.imported import Imported
from batchyard.snapshot.source.modules import Module, Modules
from batchyard.snapshot.source.syntax import CodeDigests

# Documentation, positions, and caches that fill as a class is used or that hold addresses.
_INCIDENTAL = frozenset(
    """__doc__ __firstlineno__ __static_attributes__ __slotnames__ __abstractmethods__ _abc_impl
    _value2member_map_ __signature__ __pydantic_core_schema__ __pydantic_validator__
    __pydantic_serializer__ __pydantic_parent_namespace__ __pydantic_setattr_handlers__
    __annotate__ __annotate_func__ __annotations_cache__ __classdictcell__
    """.split()  # noqa: SIM905
)


class Library:
    """What is known of the user's code. It is read once, and kept until the next run."""

    def __init__(self, root: str, hashing: bool, handles: tuple[type, ...]) -> None:
        self.root = root
        self.handles = handles
        self.data_files = DataFiles(root)
        self.variables: set[tuple[str, str | None]] = set()
        """The values of the environment variables that have gone into digests."""
        self._warned: set[str] = set()
        self.modules = Modules()
        self._digests = CodeDigests() if hashing else None
        self._code: dict[int, tuple[CodeType, Uses, str]] = {}
        self._tables: dict[int, tuple[object, bytes | None]] = {}

    def warn(self, message: str) -> None:
        """Warn once, at the user's line that adds the job."""
        if message not in self._warned:
            self._warned.add(message)
            level, frame = 1, sys._getframe()
            while frame.f_back and not is_user_file(frame.f_code.co_filename):
                level, frame = level + 1, frame.f_back
            warnings.warn(message, stacklevel=level)

    def table(self, value: object) -> bytes | None:
        """The token of a large constant of an imported module, unless it may lead to code."""
        if id(value) not in self._tables:
            is_numeric = getattr(getattr(value, "dtype", None), "hasobject", True) is False
            digest = Hasher(self.root).value(value) if is_numeric or is_plain(value) else None
            self._tables[id(value)] = value, digest
        return self._tables[id(value)][1]

    def read(self, code: CodeType) -> tuple[Uses, str]:
        """What `code` uses, and its digest."""
        if id(code) not in self._code:
            digest = self._digests.of(code) if self._digests else ""
            self._code[id(code)] = code, uses_of(code), digest
        return self._code[id(code)][1:]


class Reach:
    """One walk. `large` gives a shared value's token, and `portable` the globals that can travel.

    What travels by value and what the job's own imports will make are hashed apart: only the
    first must be picklable, and only it can be shared.
    """

    def __init__(
        self,
        library: Library,
        scale: Scale,
        large: Callable[[object, str], bytes | None],
        portable: Callable[[dict[str, Any]], list[str]],
    ) -> None:
        self._library = library
        self._scale = scale
        self._large = large
        self._portable = portable
        self._handles = library.handles
        self.sent = Hasher(library.root, self._special_sent)
        self._live = Hasher(library.root, self._special_live)
        self.guards = Guards()
        self.imported = Imported(library.modules, self._module_global)
        self.settings = Settings(
            scale, self.guards, self._handles, self._count_setting, library.modules
        )
        self.variables: dict[str, object] = {}
        """The globals and closure variables that travel by value, by name."""
        self.parts: dict[str, str] = {}
        """The digest of each helper and constant, and of the constants' fields."""
        self.traits = Uses()
        self.docs: set[str] = set()
        self.data_files: list[DataFile] = []
        self._code: list[Uses] = []
        self._constants: dict[str, tuple[object, Hasher]] = {}
        self._parts: dict[str, set[bytes]] = {}
        self._seen: set[tuple[int, Chain]] = set()
        self._waiting: list[tuple[dict[str, Any], Chain]] = []
        self._place = "the callable"

    @property
    def unstable(self) -> str | None:
        """Why the digest cannot be trusted. A lock in an imported module is no reason."""
        return self.sent.failure or (self._live.failure if self._live.gave_up else None)

    def walk(self, values: list[object]) -> str:
        """Follow all that these values reach, and give the digest of it all."""
        tokens = [self.bound(value, self.sent) for value in values]
        while self._follow_texts() or self._waiting or self._advance():
            while self._waiting:
                self._global(*self._waiting.pop())
        for name in self.imported.run.keys() & sys.modules.keys():
            self.guards.binding(vars(sys.modules[name]), "__spec__")  # A reload replaces it.
        code = [*self._code, *(statement.uses for statement in self.imported.taken)]
        parts = self.imported.parts | self._data_parts()
        self.settings.warn_of_libraries(code)
        for name, text in self.settings.environment(code).items():
            parts[f"variable {name}"] = token(self.sent.value(text))[1:].hex()
            self._library.variables.add((name, text))
        for label, found in self._parts.items():
            parts[label] = token(parts.get(label), sorted(found))[1:].hex()
        self.parts = dict(sorted(parts.items()))
        digest = token(tokens, self.parts)[1:].hex()
        for label, (value, hasher) in self._constants.items():
            fields = field_tokens(hasher, label, value) if label in parts else {}
            self.parts |= {name: token(found)[1:5].hex() for name, found in fields.items()}
        self.traits = Uses(
            any_module=self.imported.any_module,
            reads_docs=any(uses.reads_docs for uses in code),
            mutates=any(uses.mutates for uses in code),
        )
        self.docs.update(statement.docs for statement in self.imported.taken)
        self.docs.update(f"{each.name} {each.doc}" for each in self.imported.run.values())
        return digest

    def _advance(self) -> bool:
        if self.imported.any_module:
            for name in self.settings.changed_modules():
                self.imported.follow(name, ())
        return self.imported.advance()

    def _follow_texts(self) -> bool:
        texts, self.sent.texts, self._live.texts = self.sent.texts + self._live.texts, [], []
        self.imported.follow_texts(texts)
        return bool(texts)

    def _data_parts(self) -> dict[str, str]:
        self.data_files = self._library.data_files.of(self.imported.run.values())
        if not self.data_files:
            return {}
        # What a loaded module read at import counts by the values that it made.
        code = self._code + [
            each.uses
            for each, module in self.imported.taken.items()
            if each.is_definition or module.namespace is None
        ]
        read = may_be_read(self.data_files, code, [value for value, _ in self._constants.values()])
        for file in read:
            self.guards.answer(partial(stamp_of, file.path), file.stamp)
        return {f'data file "{file.label}"': file.digest for file in read}

    def _count_setting(self, name: str, value: object) -> None:
        self._count(f"setting {name}", value, self._live, self.bound(value, self._live))

    def _count(self, label: str, value: object, hasher: Hasher, digest: bytes) -> None:
        self._parts.setdefault(label, set()).add(digest)
        self._constants[label] = value, hasher

    def bound(self, value: object, hasher: Hasher, chains: Iterable[Chain] = ((),)) -> bytes:
        """The token of a variable's value, of which the code takes the attributes in `chains`."""
        if value is MISSING:
            return token("unbound")
        if isinstance(value, ModuleType) and _is_importable(value):
            if value is sys.modules["__main__"]:
                self._enqueue(vars(value), set(), everything=True)
            for chain in chains:
                self.imported.follow(value.__name__, chain)
                if value.__name__ != "__main__" and not self._library.modules.get(value.__name__):
                    self.settings.installed(value, chain)
            return token("module", value.__name__)
        self._scale.weigh(value)
        if hasher is self.sent:
            self.guards.state(value)
        return hasher.value(value)

    def _global(self, namespace: dict[str, Any], chain: Chain) -> None:
        name = chain[0]
        value = namespace.get(name, MISSING)
        self.guards.binding(namespace, name)
        if value is MISSING:
            return
        module = namespace.get("__name__")
        place = self._place = name if module == "__main__" else f"{module}.{name}"
        kind = "helper" if callable(value) else "constant"
        kind = "import" if isinstance(value, ModuleType) else kind
        digest = self.bound(value, self.sent, [chain[1:]])
        self._count(f"{kind} {place}", value, self.sent, digest)
        self.variables[place] = value

    def _module_global(self, module: Module, chain: Chain) -> None:
        name = chain[0]
        if (namespace := module.namespace) is None:
            if module.is_edited:
                self.settings.edited(module, name)
            return
        self.guards.binding(namespace, name)
        if (value := namespace.get(name, MISSING)) is MISSING:
            return
        self.settings.variable(module, name, value)
        digest = self.bound(value, self._live, [chain[1:]])
        statements = module.binders.get(name, [])
        is_bare = isinstance(value, ModuleType) or (
            isinstance(value, CODE) and digest == named(value)
        )
        if is_bare and all(each.is_definition or each.is_import for each in statements):
            return
        # A value that the source spells out counts once, whether the module is loaded or not.
        if len(statements) != 1 or digest != self._live.value(statements[0].literal):
            kind = "helper" if callable(value) else "constant"
            self._count(f"{kind} {module.name}.{name}", value, self._live, digest)

    def _special_sent(self, value: Any) -> bytes | None:
        if id(value) in self._scale.large and (digest := self._large(value, self._place)):
            return digest
        if isinstance(value, CODE) and not isinstance(value, ModuleType) and home_of(value):
            return self._live.value(value)
        return self._special(value, self.sent)

    def _special_live(self, value: Any) -> bytes | None:
        if id(value) in self._scale.large and (digest := self._library.table(value)):
            return digest
        return self._special(value, self._live)

    def _special(self, value: Any, hasher: Hasher) -> bytes | None:
        if isinstance(value, self._handles):
            return token("handle")
        if isinstance(value, CodeType):
            return token("code", bytecode_digest(value))
        if not isinstance(value, CODE):
            return None
        if isinstance(value, ModuleType):
            if _is_importable(value):
                return self.bound(value, hasher)
            return token("module", self._attributes(vars(value), hasher, dunders=False))
        if home := home_of(value):
            return self._importable(value, home)
        if isinstance(value, type):
            return self._class(value, hasher)
        return self._function(value, hasher)

    def _importable(self, value: Any, home: ModuleType) -> bytes:
        """A function or class that the job imports. What it gathered at import counts too."""
        module = self._library.modules.get(home.__name__)
        if module is None:
            if isinstance(value, type):
                self.settings.installed_class(home, value)
            return named(value)
        self.imported.follow(module.name, (value.__qualname__.partition(".")[0],))
        if module.namespace is None:
            return named(value)
        gathered: list[object]
        if isinstance(value, type):
            gathered = [item for name, item in vars(value).items() if not is_special(name)]
            gathered = [item for item in gathered if not is_method(item)]
        elif is_dispatcher(value):
            gathered = [dict(value.registry)]
        elif isinstance(value, FunctionType):
            gathered = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            gathered += map(contents, value.__closure__ or ())
        else:
            gathered = []
        tokens = [self.bound(item, self._live) for item in gathered]
        if isinstance(value, type):
            self._subclasses(value)
            self.settings.attributes(module, value)
            self.imported.classes.add((module.name, (value.__qualname__.partition(".")[0],)))
        if isinstance(value, type | CachedFunction):
            if defaults := computed_defaults(module, value):
                digest = token([self.bound(item, self._live) for item in defaults])
                label = f"a default of {module.name}.{value.__qualname__}"
                self._count(label, None, self._live, digest)
        return token(named(value), tokens) if tokens else named(value)

    def _subclasses(self, cls: type) -> None:
        """Follow the subclasses of a class that looks them up, as plug-in schemes do."""
        module = self._library.modules.get(cls.__module__)
        if module and b"__subclasses__" in (module.source or b""):
            subclasses: list[type] = type.__subclasses__(cls)
            for subclass in subclasses:
                if home_of(subclass):
                    self.imported.follow(subclass.__module__, (subclass.__name__,))

    def _class(self, cls: type, hasher: Hasher) -> bytes:
        if not cls.__flags__ & HEAP_TYPE:
            return named(cls)
        self.guards.namespace(vars(cls))
        self.docs.add(f"{cls.__qualname__} {cls.__doc__}")
        family = hasher.value((type(cls), *cls.__bases__))
        namespace = dict(vars(cls))
        if sys.version_info >= (3, 14):
            namespace["__annotations__"] = annotations_of(cls)
        return token(named(cls), family, self._attributes(namespace, hasher, dunders=True))

    def _attributes(self, namespace: Any, hasher: Hasher, *, dunders: bool) -> bytes:
        tokens = []
        for name, value in sorted(namespace.items()):
            if name in _INCIDENTAL or isinstance(value, GetSetDescriptorType):
                continue
            if isinstance(value, MemberDescriptorType) or type(value).__name__ == "_tuplegetter":
                continue
            if not is_special(name):
                tokens.append((name, self.bound(value, hasher)))
            elif dunders and not (name == "__annotations__" and not value):
                tokens.append((name, hasher.value(value)))
        return token(tokens)

    def _function(self, function: Any, hasher: Hasher) -> bytes:
        if isinstance(function, CachedFunction):
            return token(
                "cached", hasher.value((function.__wrapped__, function.cache_parameters()))
            )
        if is_dispatcher(function):
            self.guards.namespace(function.registry)
            return token("dispatcher", hasher.value(dict(function.registry)))
        self.guards.function(function)
        code = function.__code__
        uses, digest = Uses(locals={(name,) for name in code.co_freevars}), code.co_qualname
        is_users = is_user_file(code.co_filename) or code.co_filename.startswith("<string")
        if is_users and not is_salted(code):
            uses, digest = self._library.read(code)
            self._code.append(uses)
            self.docs.add(f"{function.__qualname__} {function.__doc__}")
            self._globals_of(function, uses, hasher)
        return token(
            module_label(function),
            function.__name__,
            digest,
            self._closed_over(function, uses, hasher),
            [self.bound(value, hasher) for value in function.__defaults__ or ()],
            self._attributes(function.__kwdefaults__ or {}, hasher, dunders=True),
            self._attributes(function.__dict__, hasher, dunders=True),
            hasher.value(annotations_of(function)),
        )

    def _closed_over(self, function: FunctionType, uses: Uses, hasher: Hasher) -> list[object]:
        """The tokens of a function's cells."""
        tokens: list[object] = []
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            chains = [chain[1:] for chain in sorted(uses.locals) if chain[0] == name]
            outer, self._place = self._place, name
            tokens.append((name, self.bound(contents(cell), hasher, chains or [()])))
            self._place = outer
            if hasher is self.sent:
                self.variables[f"{function.__qualname__}.{name}"] = contents(cell)
        return tokens

    def _globals_of(self, function: FunctionType, uses: Uses, hasher: Hasher) -> None:
        namespace = function.__globals__
        self.imported.follow_imports(uses, namespace.get("__package__") or "")
        chains = set(uses.globals)
        name = namespace.get("__name__", "")
        if hasher is self._live and self._library.modules.get(name):
            for chain in [()] if uses.any_global else sorted(chains):
                self.imported.follow(name, chain)
            return
        self._enqueue(namespace, chains, everything=uses.any_global or uses.own_module)

    def _enqueue(self, namespace: dict[str, Any], chains: set[Chain], *, everything: bool) -> None:
        if everything:
            self.guards.namespace(namespace)
            chains.update((name,) for name in self._portable(namespace))
        for chain in sorted(chains):
            if (id(namespace), chain) not in self._seen:
                self._seen.add((id(namespace), chain))
                self._waiting.append((namespace, chain))


def _is_importable(module: ModuleType) -> bool:
    return module.__name__ in sys.modules
