"""A tree map over named tuples."""

from collections.abc import Callable
from typing import Any


def tree_map(function: Callable[..., Any], *trees: Any) -> Any:
    """Call `function` on the matching arrays of these named tuples, which may be nested. The result has their form."""
    if not isinstance(trees[0], tuple):
        return function(*trees)
    fields = (tree_map(function, *field) for field in zip(*trees, strict=True))
    return type(trees[0])(*fields)
