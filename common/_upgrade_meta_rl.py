"""Meta-RL's runs from format 1 to 2."""

import re
from typing import Any

import numpy as np

_META_RL_NAMES = {
    r"input_norm\.": "inputs.norm.",
    r"picture_encoders\.": "inputs.picture_encoders.",
    r"sequence\.table\.": "sequence.position_embedding.",
    r"(sequence\.layers\.\d+)\.norms\.0": r"\1.attention_norm",
    r"(sequence\.layers\.\d+)\.norms\.1": r"\1.extra_attention_norm",
    r"(sequence\.layers\.\d+)\.norms\.2": r"\1.mlp_norm",
    r"(sequence\.layers\.\d+)\.norms\.3": r"\1.extra_mlp_norm",
    r"(sequence\.blocks\.\d+)\.widen": r"\1.in_projection",
    r"(sequence\.blocks\.\d+)\.narrow": r"\1.out_projection",
    r"(sequence\.blocks\.\d+)\.taps": r"\1.conv_weight",
    r"(sequence\.blocks\.\d+)\.tap_bias": r"\1.conv_bias",
}


def upgrade(settings: dict[str, Any], progress: dict[str, Any], tensors: dict[str, Any]) -> None:
    if "env_kwargs" not in settings:  # of 3ac3909
        settings.update(env_kwargs=None, normalize_inputs=False, greedy_eval=False, greedy_rollouts=False)
        if settings.get("env_id", "MetaFrozenLake") != "MetaFrozenLake":
            # It played single episodes, whatever it recorded, and knew neither action masks nor reset_task().
            settings.update(k_episodes=1, max_episode_steps=None, use_action_mask=False, use_reset_task=False)
            settings.update(lake_size=5, hard_mode=False, recover_mode=False, slip_chance=0.0)

    for name in [name for name in tensors if name.startswith("params/")]:
        new_name = name.removeprefix("params/")
        for old, new in _META_RL_NAMES.items():
            new_name = re.sub(f"^{old}", new, new_name)
        tensors[f"params/{new_name}"] = tensors.pop(name)

    if "trials/actions" in tensors and "trials/time" not in tensors:  # the actions were padded with -1
        tensors["trials/time"] = (tensors["trials/actions"] >= 0).sum(1)
    if "replay/epochs" in tensors:
        tensors.setdefault("replay/checksums", np.zeros(0, np.int64))
