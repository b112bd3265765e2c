"""One bin as a Gymnasium environment."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from common.errors import require
from envs.packing.drawing import draw_bin
from envs.packing.episodes import REWARD_SCALE
from envs.packing.simulator import Bins, Offers, PackingRules
from envs.packing.streams import Source, uniform_boxes

Observation = dict[str, np.ndarray]


class PackingEnv(gymnasium.Env[Observation, int]):
    """The action is the index of a leaf. One that `action_mask` rules out ends the episode without reward.

    The observation holds the rows of simulator.Nodes, padded with zeros. The default task is the discrete one.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 4}  # type: ignore[misc]

    def __init__(
        self,
        setting: int = 2,
        rules: PackingRules | None = None,
        source: Source | None = None,
        render_mode: str | None = None,
    ) -> None:
        require(setting in (1, 2, 3), f"the setting is {setting}: choose 1, 2 or 3")
        rules = rules or PackingRules(stability="none" if setting == 2 else "conserving")
        self.render_mode, self._bins = render_mode, Bins(1, rules)
        self._source = source or uniform_boxes(setting, np.full(3, 10), 1, 5)
        box, leaf, item = rules.node_sizes
        shapes = {"boxes": (rules.internal_holder, box), "leaves": (rules.leaf_holder, leaf), "item": (item,)}
        self.action_space = spaces.Discrete(rules.leaf_holder)  # type: ignore[assignment]
        self.observation_space = spaces.Dict(  # type: ignore[assignment]
            {name: spaces.Box(0, 4, shape) for name, shape in shapes.items()},
            box_mask=spaces.MultiBinary(rules.internal_holder),
            action_mask=spaces.MultiBinary(rules.leaf_holder),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._stream = self._source(self.np_random)
        self._bins.reset(0, self._stream.bin_size, self._stream.min_side)
        return self._observe(), self._info()

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        before, legal = self._bins.utilisation[0], 0 <= action < self._leaves.counts[0]
        if legal:
            self._bins.place(self._offers, self._leaves.placements[:, action].copy())
        observation, reward = self._observe(), REWARD_SCALE * float(self._bins.utilisation[0] - before)
        return observation, reward, bool(not legal or self._leaves.counts[0] == 0), False, self._info()

    def render(self) -> Any:
        return draw_bin(self._stream.bin_size, self._info()["placements"]) if self.render_mode else None

    def _info(self) -> dict[str, Any]:
        low, high = np.hsplit(self._bins.contents.boxes[0, : self._bins.num_boxes[0]], 2)
        return {"utilisation": float(self._bins.utilisation[0]), "placements": np.hstack([low, high - low])}

    def _observe(self) -> Observation:
        rules, position = self._bins.rules, self._bins.num_boxes
        box = self._stream.take(position.clip(max=len(self._stream.sizes) - 1))
        turns = box.turns * (position < len(self._stream.sizes))  # past the end, a box that fits no way
        self._offers = Offers(
            np.zeros(1, np.int64), box.sizes, box.density, turns, self.np_random.integers(2**62, size=1)
        )
        self._leaves = self._bins.leaves(self._offers)
        nodes = self._bins.nodes(self._offers, self._leaves)
        return {
            "boxes": np.pad(nodes.boxes, ((0, rules.internal_holder - len(nodes.boxes)), (0, 0))),
            "leaves": np.pad(nodes.leaves, ((0, rules.leaf_holder - len(nodes.leaves)), (0, 0))),
            "item": nodes.items[0],
            "box_mask": (np.arange(rules.internal_holder) < len(nodes.boxes)).astype(np.int8),
            "action_mask": (np.arange(rules.leaf_holder) < len(nodes.leaves)).astype(np.int8),
        }
