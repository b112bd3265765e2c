"""Any supported Gymnasium observation space, as what a network reads: one vector of numbers, and any pictures."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from common.errors import UserError, require

MAX_VALUES = 65_536  # in an observation, once its discrete entries are one-hot
MAX_PICTURE_SIDE = 512
HUGE = np.float32(1e18)  # its square is still a float32
ARRAY_SPACES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def picture_shape(array: Any) -> tuple[int, int, int] | None:
    """[height, width, channels] if this array, or space, is a picture, else None.

    A picture has sides of at least 5 and up to 16 channels: last, first, or as a stack of frames with channels last.
    Without channels it has bytes and sides of at least 16, since other matrices are mostly tables of readings.
    """
    shape = array.shape
    if len(shape) == 2 and min(shape) >= 16 and array.dtype == np.uint8:
        return shape[0], shape[1], 1
    if len(shape) == 3:
        height, width, channels = (*shape[1:], shape[0]) if _has_channels_first(shape) else shape
    elif len(shape) == 4:
        height, width, channels = shape[1], shape[2], shape[0] * shape[3]
    else:
        return None
    return (height, width, channels) if min(height, width) >= 5 and 1 <= channels <= 16 else None


def as_picture(array: Any) -> Any:
    """A numpy or JAX array that has a `picture_shape`, in that shape."""
    if array.ndim == 4:
        array = array.transpose(1, 2, 0, 3)
    elif array.ndim == 3 and _has_channels_first(array.shape):
        return array.transpose(1, 2, 0)
    return array.reshape(*array.shape[:2], -1)


def _has_channels_first(shape: Sequence[int]) -> bool:
    return shape[0] < min(shape[1:]) and shape[2] > 4


class _Entry:
    """One array of an observation. All that follows from its space is worked out once, since every step reads it."""

    def __init__(self, path: tuple[Any, ...], space: Any) -> None:
        self.path = path  # keys and indices, from the whole observation to this array
        self.space = space
        self.name = "observation" + "".join(f"[{key!r}]" for key in path)
        self._shape = getattr(space, "shape", None)
        self._is_bytes = getattr(space, "dtype", None) == np.uint8
        self._is_one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)

    def find(self, observation: Any) -> np.ndarray:
        try:
            for key in self.path:
                observation = observation[key]
            return np.asarray(observation)
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{self.name} cannot be read ({error!r}): return what observation_space declares") from None

    def read(self, observation: Any, row: int | None = None) -> np.ndarray:
        array = self.find(observation)
        if row is not None:
            array = array[row]
        if array.shape != self._shape:
            wrong = f"{self.name} has the shape {array.shape}, not {self._shape}"
            require(array.size == 1 == math.prod(self.space.shape), f"{wrong}: correct it or observation_space")
            array = array.reshape(self._shape)
        if not _is_finite(array):
            raise UserError(f"{self.name} is not a finite number, or above 1e18: correct the environment")
        if self._is_bytes and array.dtype != np.uint8 and (array.astype(np.uint8) != array).any():
            raise UserError(f"{self.name} is not whole numbers from 0 to 255: correct it or its space's dtype, uint8")
        return array

    def read_flat(self, observation: Any, row: int | None) -> np.ndarray:
        array = self.read(observation, row)
        if not self._is_one_hot:
            return array.ravel()
        whole = array.astype(self.space.dtype)
        if not (self.space.contains(whole) and (whole == array).all()):
            raise UserError(f"{self.name} is {array}, outside {self.space}: correct it or observation_space")
        return np.asarray(spaces.flatten(self.space, whole))


def _is_finite(array: np.ndarray) -> bool:
    """And below `HUGE`. Counting takes half as long as `all`."""
    kind = array.dtype.kind
    return kind in "biu" or (kind == "f" and np.count_nonzero(abs(array) < HUGE) == array.size)


def leaves(space: Any, sort_keys: bool, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each space within nested Dicts and Tuples, after the keys and indices that lead to it."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.keys(), key=str) if sort_keys else space.keys():
            yield from leaves(space[key], sort_keys, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space):
            yield from leaves(part, sort_keys, (*path, index))
    else:
        yield path, space


def unsupported(name: str, space: Any) -> UserError:
    if type(space).__module__.startswith("gym."):
        return UserError(f"the {name} has a space of the old package gym: use gymnasium.spaces")
    supported = "Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
    return UserError(f"the {name} has the space {space}, which is not supported: use {supported}")


class ObservationFormat:
    """Discrete entries become one-hot. Pictures stay uint8 if they are. Text is left out, and listed in `left_out`."""

    def __init__(
        self, space: spaces.Space, pictures: bool = True, sort_keys: bool = True, max_side: int = MAX_PICTURE_SIDE
    ) -> None:
        """Without `pictures` all is flattened. With `sort_keys`, the order of a Dict's entries does not matter."""
        self.space = space
        self.left_out: list[str] = []
        self._vectors: list[_Entry] = []
        self._pictures: list[_Entry] = []
        for entry in (_Entry(*leaf) for leaf in leaves(space, sort_keys)):
            if isinstance(entry.space, spaces.Space) and np.dtype(entry.space.dtype).kind == "U":
                self.left_out.append(entry.name)
            elif not isinstance(entry.space, ARRAY_SPACES):
                raise unsupported(entry.name, entry.space)
            elif pictures and isinstance(entry.space, spaces.Box) and picture_shape(entry.space):
                self._pictures.append(entry)
            else:
                self._vectors.append(entry)

        self.num_values = sum(spaces.flatdim(entry.space) for entry in self._vectors)
        self.picture_spaces = [entry.space for entry in self._pictures]
        self.picture_shapes: list[Any] = [picture_shape(space) for space in self.picture_spaces]
        self.picture_dtypes = [np.uint8 if each.space.dtype == np.uint8 else np.float32 for each in self._pictures]
        require(self.num_values or self._pictures, "the observation holds no numbers: give it a Box or Discrete entry")
        require(
            self.num_values <= MAX_VALUES,
            f"the observation has {self.num_values:,} numbers, and the limit is {MAX_VALUES:,}: make it smaller",
        )
        require(
            all(max(shape) <= max_side for shape in self.picture_shapes),
            f"a picture's side is above the limit of {max_side}: use gymnasium.wrappers.ResizeObservation",
        )

    def batch_size(self, observation: Any) -> int | None:
        """The length of the extra first axis that a vector environment's observation has. None for a single one."""
        sizes = set()
        for entry in (*self._vectors, *self._pictures):
            array = entry.find(observation)
            sizes.add(len(array) if array.ndim == len(entry.space.shape) + 1 else None)
        require(len(sizes) == 1, "the observation's entries are for different numbers of environments: stack all alike")
        return sizes.pop()

    def encode(self, observation: Any, row: int | None = None) -> tuple[np.ndarray, list[np.ndarray]]:
        """The vector and the pictures, as new arrays; of a batch, those of one `row`. Refuse what does not fit."""
        parts = [entry.read_flat(observation, row) for entry in self._vectors]
        values = (
            np.concatenate(parts or [np.zeros(0)], dtype=np.float32) if len(parts) != 1 else parts[0].astype(np.float32)
        )
        if not self._pictures:
            return values, []
        pictures = [as_picture(entry.read(observation, row)) for entry in self._pictures]
        return values, [picture.astype(dtype) for picture, dtype in zip(pictures, self.picture_dtypes, strict=True)]
