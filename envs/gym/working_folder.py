"""Importing from the working folder, even if the user's package is called `common`, `envs` or `extras`."""

import builtins
import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

TOP_LEVEL_NAMES = ("common", "envs", "extras")

_OURS = Path(__file__).resolve().parents[2]
_OUR_PACKAGES = tuple(f"{_OURS / name}/" for name in TOP_LEVEL_NAMES)
_merged: set[Path] = set()
_shadowed: dict[Path, dict[str, ModuleType]] = {}  # the user's modules that have the name of one of ours


@contextmanager
def working_folder_first() -> Iterator[Callable[[str], ModuleType]]:
    """A user's package with one of our names is merged into ours, once they import it. Within the block theirs wins
    any clash. Gives the function that imports a module in their name.
    """
    folder = Path.cwd().resolve()
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    is_plainrl = folder == _OURS or (folder / "plainrl" / "policies.py").is_file()
    shared = () if is_plainrl else TOP_LEVEL_NAMES
    plain_import = builtins.__import__

    def merge(module_name: str) -> None:
        name, *inner = module_name.split(".")
        if name not in shared or (inner and inner[0] not in _modules_in(folder / name)):
            return
        for source in (folder / name / "__init__.py", folder / f"{name}.py"):
            if source.is_file() and source not in _merged:
                _merged.add(source)
                try:
                    exec(compile(source.read_bytes(), source, "exec"), vars(importlib.import_module(name)))
                except BaseException:
                    _merged.remove(source)
                    raise

    def import_module(name: str) -> ModuleType:
        merge(name)
        return importlib.import_module(name)

    def import_statement(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and not str((globals or {}).get("__file__")).startswith(_OUR_PACKAGES):
            merge(name)
        return plain_import(name, globals, locals, fromlist, level)

    with ExitStack() as undo:
        for name in shared:
            if (folder / name).is_dir():
                undo.enter_context(_searched_first(importlib.import_module(name), folder / name))
        undo.callback(setattr, builtins, "__import__", plain_import)
        builtins.__import__ = import_statement
        yield import_module


@contextmanager
def _searched_first(package: ModuleType, theirs: Path) -> Iterator[None]:
    ours = _OURS / package.__name__
    both = _modules_in(ours) & _modules_in(theirs)

    def swap_in(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        """Returns the modules that were there."""
        clashing = [name for name in sys.modules if name.startswith(f"{package.__name__}.")]
        before = {name: sys.modules.pop(name) for name in clashing if name.split(".")[1] in both}
        sys.modules.update(modules)
        for name in both:
            vars(package).pop(name, None)
            if module := modules.get(f"{package.__name__}.{name}"):
                setattr(package, name, module)
        return before

    hidden = swap_in(_shadowed.get(theirs, {}))
    package.__path__ = [str(theirs), str(ours)]
    try:
        yield
    finally:
        package.__path__ = [str(ours), str(theirs)]
        _shadowed[theirs] = swap_in(hidden)


def _modules_in(folder: Path) -> set[str]:
    return {module.name for module in pkgutil.iter_modules([str(folder)])}
