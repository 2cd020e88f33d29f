"""Replaces names in an engine: all of them, or none.

Importing some of an engine's modules initialises CUDA, which its front-end process must not do, and
others serve a single model. So names are looked up in the source, and a module that has not been
imported yet is patched when the engine imports it.
"""

import functools
import inspect
import symtable
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple


class UnsupportedError(RuntimeError):
    """The engine's version or configuration is one that the plug-in cannot serve."""


class Patch(NamedTuple):
    module: str
    name: str  # "name" or "Class.name"
    replace: Callable[[Any], Any] | None = None  # gets the original; None if we only use the name


def by(replacement: object) -> Callable[[Any], Any]:
    return lambda _original: replacement


def returning(result: object) -> Callable[[Any], Any]:
    return by(lambda *_args, **_kwargs: result)


def around(wrapper: Callable[..., Any]) -> Callable[[Any], Any]:
    """`wrapper` gets the original function, and then the arguments."""

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return wrapped

    return replace


def known_release(engine: ModuleType, known: Sequence[str]) -> str:
    """A local label, as in 0.36.0+cpu, does not make another release."""
    release = str(engine.__version__).partition("+")[0]
    if release not in known:
        raise UnsupportedError(
            f"this is version {engine.__version__}, and the plug-in knows {' and '.join(known)}"
        )
    return release


def install(engine: ModuleType, patches: Sequence[Patch]) -> None:
    _require_names(engine, patches)
    changes = [patch for patch in patches if patch.replace]
    _apply([patch for patch in changes if patch.module in sys.modules])
    sys.meta_path.insert(0, _Finder(changes))


def _require_names(engine: ModuleType, patches: Sequence[Patch]) -> None:
    @functools.cache
    def names_in(module: str) -> set[str]:
        path = Path(engine.__path__[0], *module.split(".")[1:]).with_suffix(".py")
        if not path.exists():
            return set()
        table = symtable.symtable(path.read_text(encoding="utf-8"), str(path), "exec")
        scopes = [("", table), *((f"{one.get_name()}.", one) for one in table.get_children())]
        return {
            prefix + symbol.get_name()
            for prefix, scope in scopes
            for symbol in scope.get_symbols()
            if symbol.is_assigned() or symbol.is_imported()
        }

    if missing := [
        f"{module}.{name}" for module, name, _ in patches if name not in names_in(module)
    ]:
        raise UnsupportedError(f"this installation has no {', '.join(missing)}")


def _apply(patches: Sequence[Patch]) -> None:
    """Makes every replacement before it assigns the first."""
    assignments: list[tuple[object, str, object]] = []
    for module, qualified, replace in patches:
        assert replace is not None
        *classes, name = qualified.split(".")
        owner = functools.reduce(getattr, classes, sys.modules[module])
        original = inspect.getattr_static(owner, name, None)  # None if an optional import failed
        replacement = replace(original)
        places = [(owner, name)]
        if not classes and isinstance(original, FunctionType):
            places += _imports_of(original, package=module.partition(".")[0])
        assignments += [(*place, replacement) for place in places]
    for assignment in assignments:
        setattr(*assignment)


def _imports_of(function: FunctionType, package: str) -> list[tuple[Any, str]]:
    """Where `from module import function` has already copied it."""
    modules = [one for name, one in list(sys.modules.items()) if name.startswith(f"{package}.")]
    return [
        (module, name)
        for module in modules
        for name, value in getattr(module, "__dict__", {}).items()
        if value is function
    ]


class _Loader(SourceFileLoader):
    patches: Sequence[Patch]

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _apply(self.patches)


class _Finder:
    def __init__(self, patches: Sequence[Patch]) -> None:
        self._patches: dict[str, list[Patch]] = {}
        for patch in patches:
            self._patches.setdefault(patch.module, []).append(patch)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._patches else None
        if spec and spec.origin:
            spec.loader = loader = _Loader(name, spec.origin)
            loader.patches = self._patches[name]
        return spec
