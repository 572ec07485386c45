"""Imports packages in a fork server, and hides each from a job until the job imports it.

So a job finds in `sys.modules` what it would find in a new interpreter, whatever ran before it.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder

from ..pickles.sources import Importer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable
    from types import ModuleType
    from typing import Any

_SAFE_PACKAGES = """
    batchyard cloudpickle msgspec typing_extensions packaging six
    numpy scipy sklearn joblib threadpoolctl narwhals pandas pyarrow dateutil pytz
    attr attrs pydantic pydantic_core annotated_types typing_inspection
    omegaconf hydra antlr4 yaml
    psutil charset_normalizer rich numexpr bottleneck lz4
"""
_UNSAFE_STANDARD = "antigravity this idlelib tkinter _tkinter turtle readline rlcompleter pdb"
_SAFE = (sys.stdlib_module_names - {*_UNSAFE_STANDARD.split()}) | {*_SAFE_PACKAGES.split()}
"""Importing these opens no device and starts no thread that a fork would miss. Their only random
states are those of `random`, which a fork seeds anew by itself, and of `numpy.random`."""
_CONFIGURABLE = {"numpy", "scipy", "sklearn", "joblib", "pandas", "pyarrow", "numexpr", "pydantic"}
_READ_AT_IMPORT = (
    *("OMP_", "GOMP_", "OPENBLAS_", "GOTO", "MKL_", "BLIS_", "NPY_", "NUMPY_", "SCIPY_"),
    *("SKLEARN_", "JOBLIB_", "LOKY_", "PANDAS_", "ARROW_", "NUMEXPR_", "PYDANTIC_"),
)
"""How the environment variables begin that the configurable packages read as they are imported."""


class Unsafe(Exception):
    """This process must not be forked any more, because of the package that it names."""


def safe_among(modules: Iterable[str]) -> list[str]:
    """Those that a fork server may import.

    >>> safe_among(["numpy.linalg", "torch", "json", "sklearn.experimental.enable_halving_search_cv"])
    ['numpy.linalg', 'json']
    """
    # An experimental module of scikit-learn adds names to the others.
    return [m for m in modules if m.partition(".")[0] in _SAFE and ".experimental" not in m]


def _settings() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if name.startswith(_READ_AT_IMPORT)}


class _Package:
    """A top-level module or package."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.needs: set[str] = set()
        """The packages that importing it brings in."""
        self.variables: dict[str, str] = {}
        """What importing it adds to the environment."""


class _Loader:
    """Hands out a module that is loaded already, and is otherwise the module's own loader."""

    def __init__(self, module: ModuleType, reveal: Callable[[str], None]) -> None:
        self._module, self._spec, self._reveal = module, module.__spec__, reveal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module.__loader__, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        assert self._spec
        module.__spec__ = self._spec
        self._reveal(self._spec.name)


class Preloaded:
    """A meta path finder for the hidden packages."""

    def __init__(self, on_mismatch: Callable[[str], None]) -> None:
        """`on_mismatch` is told why a package is not what a job's own import would make it."""
        self._on_mismatch = on_mismatch
        self._packages: dict[str, _Package] = {}
        self._revealed: set[str] = set()
        self._always_there = {name.partition(".")[0] for name in sys.modules} | {"__mp_main__"}
        self._settings = _settings()
        sys.meta_path.insert(0, self)

    def load(self, modules: Collection[str]) -> None:
        """Import and hide `modules`, of which each follows those that it needs."""
        by_package: dict[str, list[str]] = {}
        for name in modules:
            by_package.setdefault(name.partition(".")[0], []).append(name)
        # A package's own module is the last of its modules to be done.
        places = {name: place for place, name in enumerate(modules)}
        for package in sorted(by_package, key=lambda name: places.get(name, len(places))):
            environment = dict(os.environ)
            for name in (package, *by_package[package]):
                try:
                    import_module(name)
                except ImportError:
                    continue  # It is an alias, which only the job's own imports can make.
                except Exception as error:
                    raise Unsafe(package) from error
            self._check(package)
            added = {name: os.environ.pop(name) for name in os.environ.keys() - environment}
            self._hide(package, added)
            self._settings = _settings()

    def _check(self, package: str) -> None:
        """A safe package may import an optional one, of which we know nothing."""
        for name, module in sys.modules.items():
            # A private one, or mypyc's, is a part of the package that has imported it.
            is_part = name.startswith("_") or name.endswith("__mypyc")
            spec = None if is_part else getattr(module, "__spec__", None)
            if spec and isinstance(spec.loader, ExtensionFileLoader):
                if not safe_among([spec.name]):
                    raise Unsafe(package)
        if (threading := sys.modules.get("threading")) and threading.active_count() > 1:
            raise Unsafe(package)

    def _hide(self, imported: str, variables: dict[str, str]) -> None:
        present = {name.partition(".")[0] for name in sys.modules} - self._always_there
        for name in present:
            if name not in self._packages:
                self._packages[name] = package = _Package()
                # What came along with `imported` may need anything else that did.
                package.needs = present - {imported}
                if name in sys.stdlib_module_names:
                    package.needs &= sys.stdlib_module_names
        if imported in present:
            self._packages[imported].needs |= present
            self._packages[imported].variables |= variables
        for name in list(sys.modules):
            if (top := name.partition(".")[0]) in present:
                self._packages[top].modules[name] = sys.modules.pop(name)
        self._revealed.clear()

    def modules(self) -> dict[str, ModuleType]:
        """All that are hidden."""
        return {n: m for package in self._packages.values() for n, m in package.modules.items()}

    def files(self) -> list[str]:
        """Those that the hidden packages are imported from."""
        tops = (package.modules.get(name) for name, package in self._packages.items())
        return [file for top in tops if (file := getattr(top, "__file__", None))]

    def reseed(self) -> None:
        """Give this fork random numbers of its own."""
        if "numpy" in self._packages:
            if random := self._packages["numpy"].modules.get("numpy.random"):
                random.seed()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._packages or name in self._revealed:
            return None
        module = self._packages[name].modules.get(name)
        if module is None or (own := getattr(module, "__spec__", None)) is None:
            return None
        if own.has_location and getattr(PathFinder.find_spec(name), "origin", "") != own.origin:
            self._on_mismatch(f"it imports {name} from another folder than earlier jobs did")
        spec = ModuleSpec(name, _Loader(module, self._reveal), origin=own.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = own.submodule_search_locations
        spec.has_location = own.has_location
        return spec

    def _reveal(self, name: str) -> None:
        package = self._packages[name]
        needs = package.needs - self._revealed
        if not needs.isdisjoint(_CONFIGURABLE):
            if changed := _settings().items() ^ self._settings.items():
                self._on_mismatch(f"it sets {min(changed)[0]} before it imports {name}")
        self._revealed |= needs
        new = [need for need in needs if need == name or need not in sys.modules]
        for need in new:
            sys.modules.update(self._packages[need].modules)
        for variable, text in package.variables.items():
            if variable not in os.environ:
                os.environ[variable] = text
                self._settings = _settings()
        for finder in sys.meta_path:
            if isinstance(finder, Importer):
                finder.note_imported(new)
