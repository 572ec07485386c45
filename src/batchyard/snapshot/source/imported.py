"""Follows names through the source of the user's imported modules, which jobs import anew."""

from collections.abc import Callable, Iterable

from batchyard.core.call import Roots
from batchyard.snapshot.objects.sizes import is_immutable
from batchyard.snapshot.source.bytecode import Chain, Import, Uses, digest_of
from batchyard.snapshot.source.modules import NOT_LITERAL, Module, Modules, Statement


def absolute(name: str, level: int, package: str) -> str:
    if not level:
        return name
    return ".".join(filter(None, [package.rsplit(".", level - 1)[0], name]))


class Imported:
    """The statements that some code reaches. `on_name` hears of each global that it takes."""

    def __init__(self, modules: Modules, on_name: Callable[[Module, Chain], None]) -> None:
        self._modules = modules
        self._on_name = on_name
        self.run: dict[str, Module] = {}
        """The modules that the job will import."""
        self.parts: dict[str, str] = {}
        self.any_module = False
        self._whole: set[str] = set()
        self._followed: set[tuple[str, Chain]] = set()
        self._waiting: list[tuple[str, Chain]] = []
        self.taken: dict[Statement, Module] = {}
        self.classes: set[tuple[str, Chain]] = set()
        self._unseen_state = False

    @property
    def roots(self) -> Roots:
        """All that was followed in the user's modules."""
        return frozenset(root for root in self._followed if root[0] in self.run)

    def follow(self, module: str, chain: Chain) -> None:
        """Reach `chain` in a module; or with an empty chain, all of the module."""
        if (module, chain) not in self._followed:
            self._followed.add((module, chain))
            self._waiting.append((module, chain))

    def follow_imports(self, uses: Uses, package: str) -> None:
        """Reach what a piece of code takes from the modules that it imports itself."""
        self.any_module |= uses.any_module
        self.follow_texts(uses.texts)
        for found in uses.imports:
            self._import(found, package)
            for chain in sorted(uses.locals | uses.globals):
                if chain[0] == found.alias:
                    base = absolute(found.base, found.level, package)
                    self.follow(base, found.chain + chain[1:])

    def follow_texts(self, texts: Iterable[str]) -> None:
        """Reach what these texts name, if they are dotted names."""
        for root in sorted(self._modules.named_by(texts, whole=False)):
            self.follow(*root)

    def advance(self) -> bool:
        """Follow all that waits, and say whether there was anything."""
        for name, module in list(self.run.items()):
            if self.any_module or name.rpartition(".")[0] in self._whole:
                self.follow(name, ())
            if self._unseen_state:
                active = [each for each in module.statements if each.calls or each.changes]
                self._take(f"import-time code of {name}", module, active)
        busy = bool(self._waiting)
        while self._waiting:
            name, chain = self._waiting.pop()
            if found := self._run(name):
                if chain and chain[0] != "__dict__":
                    self._name(found, chain)
                else:
                    self._everything(found)
        return busy

    def _import(self, found: Import, package: str) -> None:
        name = absolute(found.module, found.level, package)
        if self._run(name) and found.chain:
            self._run(f"{name}.{found.chain[0]}")

    def _run(self, name: str) -> Module | None:
        if name in self.run:
            return self.run[name]
        if parent := name.rpartition(".")[0]:
            self._run(parent)
        module = self._modules.get(name)
        if module is None or name in self.run:
            return module
        self.run[name] = module
        self.follow(name, ("__name__",))  # So that `advance` looks at this module again.
        if module.broken:
            self.parts[f"module {name}"] = digest_of(module.source or b"")
        for found in module.imports:
            self._import(found, module.package)
        self._take(f"top-level code of {name}", module, module.effects)
        return module

    def _everything(self, module: Module) -> None:
        self._whole.add(module.name)
        for name in sorted(module.binders):
            self.follow(module.name, (name,))
        for found in module.imports:
            if found.alias == "*":
                self.follow(absolute(found.base, found.level, module.package), ())

    def _name(self, module: Module, chain: Chain) -> None:
        name = chain[0]
        statements = module.binders.get(name, [])
        is_own = False
        imports = 0
        for found in module.imports:
            base = absolute(found.base, found.level, module.package)
            if found.alias == name:
                imports += 1
                is_own |= (base, found.chain) == (module.name, (name,))
                self.follow(base, found.chain + chain[1:])
            elif found.alias == "*":
                self.follow(base, chain)
        if is_own or not statements:
            if module.folders is not None:
                self.follow(f"{module.name}.{name}", chain[1:])
            if "__getattr__" in module.binders and not name.startswith("__"):
                self.follow(module.name, ("__getattr__",))
        defined = any(each.is_definition for each in statements)
        kind = "import" if imports else "helper" if defined else "constant"
        self._take(f"{kind} {module.name}.{name}", module, statements)
        if any(each.has_class for each in statements):
            self.classes.add((module.name, (name,)))
        if statements or not name.startswith("__"):
            self._on_name(module, chain)
        if module.namespace is None and not imports and not all(map(_is_fixed, statements)):
            # With no live value to look at, any code that runs at import may have filled it.
            self._unseen_state = True

    def _take(self, label: str, module: Module, statements: list[Statement]) -> None:
        if not statements or label in self.parts:
            return
        self.parts[label] = digest_of(
            " ".join(each.digest + _versions(module, each) for each in statements).encode()
        )
        for statement in statements:
            if statement in self.taken:
                continue
            self.taken[statement] = module
            self.follow_imports(statement.uses, module.package)
            if statement.uses.any_global:
                self.follow(module.name, ())
            # In order, as the digest of values that refer to each other depends on which is met first.
            for chain in sorted(statement.uses.globals):
                self.follow(module.name, chain)


def _is_fixed(statement: Statement) -> bool:
    if statement.is_definition:
        return not statement.calls and not statement.uses.binds & statement.changes
    return statement.literal is not NOT_LITERAL and is_immutable(statement.literal)


def _versions(module: Module, statement: Statement) -> str:
    """Which binding the statement sees, of each name that is bound more than once."""
    if statement.is_definition:
        return ""
    return "".join(
        f",{sum(other.node.lineno < statement.node.lineno for other in binders)}"
        for name in sorted({chain[0] for chain in statement.uses.globals})
        if len(binders := module.binders.get(name, [])) > 1
    )
