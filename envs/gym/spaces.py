"""What a trained policy must know of its environment, as JSON in its checkpoint. So it loads where that is absent."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from common.checkpoint import Checkpoint
from envs.gym.actions import ActionFormat
from envs.gym.formats import MAX_PICTURE_SIDE, ObservationFormat


@dataclass(frozen=True, eq=False)
class Spaces:
    observation_space: spaces.Space  # its bounds are not saved
    action_space: spaces.Space
    masked: bool = False  # the environment gave an action mask
    max_steps: int = 0  # of a trial in meta-RL, and of an episode in World Models

    # How the network read and wrote them: see the two formats.
    pictures: bool = True
    sort_keys: bool = True
    rescale: bool = True
    max_side: int = MAX_PICTURE_SIDE
    picture_ranges: list[Any] | None = None  # for World Models, each one's black and white; None if it has no bounds
    old_rules: bool = False  # see common/upgrade.py

    # Of a JAX environment, whose observation is a tuple of its arrays: see `JaxEnv`.
    is_jax: bool = False
    num_bits: int = 0
    num_tiles: int = 0

    @cached_property
    def observations(self) -> ObservationFormat:
        return ObservationFormat(self.observation_space, self.pictures, self.sort_keys, self.max_side)

    @cached_property
    def actions(self) -> ActionFormat:
        return ActionFormat(self.action_space, self.rescale)

    def to_json(self) -> dict[str, Any] | None:
        """None if a key of a space is neither text nor an integer."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        try:
            observation_space = _to_json(self.observation_space, bounds=False)
            return fields | {"observation_space": observation_space, "action_space": _to_json(self.action_space)}
        except KeyError:
            return None

    @classmethod
    def saved_in(cls, checkpoint: Checkpoint) -> Self | None:
        """None if the checkpoint has none, as the first ones of format 1 do not."""
        saved = checkpoint.progress.get("spaces")
        if saved is None:
            return None
        return cls(**saved | {name: _from_json(saved[name]) for name in ("observation_space", "action_space")})


def _to_json(space: Any, bounds: bool = True) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        if not all(type(key) in (str, int) for key in space):
            raise KeyError(space)
        return {"kind": "Dict", "entries": [[key, _to_json(part, bounds)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "entries": [_to_json(part, bounds) for part in space]}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "shape": list(space.shape)}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
    if isinstance(space, spaces.Box):
        box = {"kind": "Box", "shape": list(space.shape), "dtype": dtype}
        if bounds:  # as text, since JSON has no infinity
            box |= {name: getattr(space, name).astype(float).astype(str).tolist() for name in ("low", "high")}
        return box
    return {"kind": "Text"}


def _from_json(saved: dict[str, Any]) -> spaces.Space:
    match saved["kind"]:
        case "Dict":
            return spaces.Dict([(key, _from_json(part)) for key, part in saved["entries"]])  # a list keeps its order
        case "Tuple":
            return spaces.Tuple([_from_json(part) for part in saved["entries"]])
        case "Discrete":
            return spaces.Discrete(saved["n"], start=saved["start"])
        case "MultiBinary":
            return spaces.MultiBinary(saved["shape"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(saved["nvec"], saved["dtype"], start=saved["start"])
        case "Box" if "low" in saved:
            low, high = (np.array(saved[name], float).astype(saved["dtype"]) for name in ("low", "high"))
            return spaces.Box(low, high, dtype=saved["dtype"])
        case "Box":
            return any_array(saved["shape"], saved["dtype"])
    return spaces.Text(max_length=1)


def any_array(shape: Any, dtype: Any) -> spaces.Box:
    """The space of all arrays of this shape and type."""
    low, high = {"b": (0, 1), "f": (-np.inf, np.inf)}.get(np.dtype(dtype).kind) or _integer_bounds(dtype)
    return spaces.Box(low, high, tuple(shape), dtype)


def _integer_bounds(dtype: Any) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max
