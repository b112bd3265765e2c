"""Array operations on every field of a named tuple. A field may itself be a named tuple."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

__all__ = ["as_tensors", "concatenate", "flatten_time", "stack", "take"]

_Fields = TypeVar("_Fields", bound=tuple)


def _map(function: Callable[..., Any], *tuples: Any) -> Any:
    if not isinstance(tuples[0], tuple):
        return function(*tuples)
    fields = (_map(function, *field) for field in zip(*tuples, strict=True))
    return type(tuples[0])(*fields)


def stack(parts: Sequence[_Fields]) -> _Fields:
    return _map(lambda *arrays: np.stack(arrays), *parts)


def concatenate(parts: Sequence[_Fields]) -> _Fields:
    return _map(lambda *arrays: np.concatenate(arrays), *parts)


def flatten_time(fields: _Fields) -> _Fields:
    """[T, B, ...] -> [T * B, ...]"""
    return _map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), fields)


def as_tensors(fields: tuple, device: torch.device) -> Any:
    return _map(lambda x: torch.as_tensor(x, device=device), fields)


def take(fields: _Fields, rows: slice | torch.Tensor) -> _Fields:
    """Some rows of each tensor."""
    if isinstance(rows, slice):
        return _map(lambda x: x[rows], fields)
    return _map(lambda x: x.index_select(0, rows), fields)
