"""Any supported Gymnasium action space, as the array that a network writes.

An action's *entries* are its choices, each counted from 0, and then its numbers, whose bounds are -1 and 1 if they have
two. As a *vector* each choice is one-hot, and padded to the longest.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from common.errors import UserError, require
from envs.gym.formats import ARRAY_SPACES, HUGE, leaves, unsupported

MAX_ACTION_SIZE = 65_536  # of the vector


class _Choices:
    def __init__(self, space: Any) -> None:
        self.space = space
        self.size = math.prod(space.shape)
        self._is_discrete = isinstance(space, spaces.Discrete)
        self._start = int(space.start) if self._is_discrete else getattr(space, "start", 0)
        counts = 2 if isinstance(space, spaces.MultiBinary) else space.nvec if hasattr(space, "nvec") else space.n
        self.counts: list[int] = np.broadcast_to(counts, space.shape).ravel().tolist()

    def decode(self, entries: np.ndarray) -> Any:
        if self._is_discrete:
            return self._start + int(entries.item())
        return (entries.reshape(self.space.shape) + self._start).astype(self.space.dtype)

    def encode(self, action: np.ndarray) -> np.ndarray:
        entries = np.ravel(action - self._start)
        if not ((entries >= 0) & (entries < self.counts)).all():
            raise ValueError(action)
        return entries


class _Numbers:
    def __init__(self, space: spaces.Box, rescale: bool) -> None:
        self.space = space
        self.size = math.prod(space.shape)
        self._low, self._high = (bound.astype(np.float64) for bound in (space.low, space.high))
        bounded = (abs(self._low) < HUGE) & (abs(self._high) < HUGE)
        self.bounds = np.where(bounded, 1, np.inf).ravel()
        # With one bound or none, 0 stands for the allowed value that is nearest to 0, and the scale is 1.
        low = np.where(bounded, self._low, 0)
        high = np.where(bounded, self._high, 0)
        self._centre = np.where(bounded, (low + high) / 2, np.clip(0, self._low, self._high)) if rescale else 0.0
        self._radius = np.where(bounded, (high - low) / 2, 1) if rescale else 1.0

    def decode(self, entries: np.ndarray) -> np.ndarray:
        action = self._centre + self._radius * entries.reshape(self.space.shape)
        action = np.minimum(np.maximum(action, self._low), self._high)
        return np.asarray(action if np.dtype(self.space.dtype).kind == "f" else np.rint(action), self.space.dtype)

    def encode(self, action: np.ndarray) -> np.ndarray:
        entries = np.ravel((action - self._centre) / np.where(self._radius > 0, self._radius, 1))
        return entries.clip(-self.bounds, self.bounds)


class ActionFormat:
    def __init__(self, space: spaces.Space, rescale: bool = True) -> None:
        """Without `rescale`, numbers are in the space's own units, and are only clipped."""
        self.space: Any = space
        arrays = dict(leaves(space, sort_keys=False))
        for array in arrays.values():
            if not isinstance(array, ARRAY_SPACES):
                raise unsupported("action", array)
        choices = {path: _Choices(array) for path, array in arrays.items() if not isinstance(array, spaces.Box)}
        numbers = {path: _Numbers(array, rescale) for path, array in arrays.items() if isinstance(array, spaces.Box)}
        self._parts: dict[tuple[Any, ...], Any] = {**choices, **numbers}
        self._starts = dict(zip(self._parts, np.cumsum([0, *(x.size for x in self._parts.values())]), strict=False))

        self.counts = tuple(count for part in choices.values() for count in part.counts)  # of each entry's choices
        self.bounds = np.concatenate([[], *(part.bounds for part in numbers.values())], dtype=np.float32)  # 1 or inf
        self.size = len(self.counts) + len(self.bounds)
        self.dtype: Any = np.float32 if numbers else np.int32
        self.vector_size = len(self.counts) * max(self.counts, default=0) + len(self.bounds)
        fits = 1 <= self.vector_size <= MAX_ACTION_SIZE
        require(fits, f"the action {space} must have 1 to {MAX_ACTION_SIZE:,} choices or numbers")
        self.exists = np.arange(max(self.counts, default=0)) < np.array(self.counts)[:, None]  # [choices, longest]

    def decode(self, entries: np.ndarray) -> Any:
        """The environment's own action."""
        if () in self._parts:
            return self._parts[()].decode(entries)

        def build(space: Any, path: tuple[Any, ...]) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: build(part, (*path, key)) for key, part in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(build(part, (*path, index)) for index, part in enumerate(space))
            start = self._starts[path]
            return self._parts[path].decode(entries[start : start + self._parts[path].size])

        return build(self.space, ())

    def encode(self, action: Any) -> np.ndarray:
        """Undo `decode`."""
        entries = []
        try:
            for path, part in self._parts.items():
                array = action
                for key in path:
                    array = array[key]
                entries.append(part.encode(np.reshape(array, part.space.shape)))
        except (LookupError, TypeError, ValueError):
            raise UserError(f"scripted_action gives {action!r:.80}, which is not in {self.space}") from None
        return np.concatenate(entries).astype(self.dtype)

    def sample(self, rng: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
        """Uniform among the allowed entries. As in Gymnasium, a number without bounds is normal."""
        if mask is not None and mask.size:
            choices = (mask * (1 + rng.random(self.exists.shape))).argmax(-1)
        else:
            choices = rng.integers(self.counts)
        if not len(self.bounds):
            return choices
        numbers = rng.uniform(-1, 1, len(self.bounds))
        unbounded = np.isinf(self.bounds)
        numbers[unbounded] = rng.standard_normal(unbounded.sum())
        return np.concatenate([choices, numbers])

    def allows(self, mask: np.ndarray, entries: np.ndarray) -> bool:
        return bool(mask[np.arange(len(mask)), entries[: len(mask)].astype(int)].all())

    def encode_mask(self, mask: Any) -> np.ndarray:  # [choices, longest] bool
        """From a mask as Gymnasium's `space.sample` takes it, or as one 0 or 1 for every choice in a row."""
        require(self.counts, "an action mask needs discrete actions: leave it out")
        flat = np.concatenate([[], *_flattened(mask, self.space)])
        if len(flat) != sum(self.counts) or not ((flat == 0) | (flat == 1)).all():
            wanted = f"{sum(self.counts)} numbers, each 0 or 1, for {self.space}"
            raise UserError(f"the action mask is {mask!r:.80}: give {wanted}")
        allowed = np.zeros_like(self.exists)
        allowed[self.exists] = flat
        return allowed


def _flattened(mask: Any, space: Any = None) -> Iterator[np.ndarray]:
    """Its parts may be nested, and differ in length."""
    is_nested = isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0])
    if isinstance(space, spaces.Box):
        return
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        for key, part in space.items():
            yield from _flattened(mask.get(key), part)
    elif isinstance(space, spaces.Tuple) and is_nested and len(mask) == len(space):
        for part_of_mask, part in zip(mask, space, strict=True):
            yield from _flattened(part_of_mask, part)
    elif mask is None and space is not None:
        yield np.ones(sum(ActionFormat(space).counts))
    elif is_nested:
        for part_of_mask in mask:
            yield from _flattened(part_of_mask)
    elif isinstance(space, spaces.MultiBinary) and np.size(mask) == math.prod(space.shape):
        yield np.stack([np.ravel(mask) != 1, np.ravel(mask) != 0], axis=1).ravel()  # 0 or 1 is forced, and 2 is free
    else:
        yield np.ravel(mask)
