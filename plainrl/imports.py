"""Importing our `common`, `envs` and `extras` in a program that has its own modules of these names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_SHARED_NAMES = ("common", "envs", "extras")
_set_aside: dict[str, ModuleType] = {}  # ours, while the program's own have their names


@contextmanager
def ours_first(home: Path) -> Iterator[None]:
    """Within the block these names are ours. After it, those that were the program's own are so again."""
    taken = [name for name in _SHARED_NAMES if _is_foreign(name, home)]
    theirs = _remove(taken)
    sys.modules.update({name: module for name, module in _set_aside.items() if name.partition(".")[0] in taken})
    sys.path.insert(0, str(home))
    try:
        yield
    finally:
        sys.path.remove(str(home))
        _set_aside.update(_remove(taken))
        sys.modules.update(theirs)


def _is_foreign(name: str, home: Path) -> bool:
    spec = find_spec(name)
    return spec is not None and Path(spec.origin or "").resolve() != home / name / "__init__.py"


def _remove(packages: list[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
