"""PPO's part of the migration to format 2."""

import re
from typing import Any

import numpy as np

_PPO_TRXL_FLAGS_OF_3AC3909 = dict(
    env_kwargs=None, prefer_gymnax=True, prefer_numba=False, normalize_observations=False, normalize_rewards=False,
    conv_encoder=False, tile_width=0, frame_width=0, advantage_eps=1e-8, dynamics_coef=0.0,
)  # fmt: skip


def upgrade(settings: dict[str, Any], progress: dict[str, Any], tensors: dict[str, Any]) -> None:
    settings.update(_PPO_TRXL_FLAGS_OF_3AC3909 | settings)
    settings["flatten_pictures"] = not settings.pop("conv_encoder")

    for name in list(tensors):
        new_name = re.sub("^(learner|actors)/", "", name)
        new_name = re.sub("/statistics/(?=values/|pictures/)", "/encoder/statistics/", new_name)
        tensors[new_name] = tensors.pop(name)
    if "memory" in tensors:  # each layer now has its own array
        memory = tensors.pop("memory")
        tensors.update({f"memory/{layer}": memory[:, layer] for layer in range(memory.shape[1])})
    if "previous" in tensors:  # the previous action and reward are now a part of the observation
        values = "episodes/observation/values"
        tensors[values] = np.hstack([tensors[values], tensors.pop("previous")])


def upgrade_spaces(spaces: dict[str, Any]) -> None:
    spaces["num_bits"] = spaces.pop("num_flags", 0)
    spaces.pop("input_scale", None)
