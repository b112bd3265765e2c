"""Format 1 to 2 for path finding."""

import re
from typing import Any

import numpy as np

_MAPF_NEWER_FLAGS = dict(swap_hints=False, imitation_timesteps=0, repair_after=0, shield_share=0.0, correction_coef=0.0)
_MAPF_MODULES = {
    "sight.": "observation_encoder.",
    "vector.": "vector_encoder.",
    "listen.among.": "message_encoder.self_attention.",
    "listen.across.": "message_encoder.cross_attention.",
    "summary.": "semantic_transformer.",
}
_MAPF_CONVOLUTIONS = (0, 2, 4, 7, 9, 11)  # their places among the activations and poolings


def upgrade(settings: dict[str, Any], progress: dict[str, Any], tensors: dict[str, Any]) -> None:
    for name, value in _MAPF_NEWER_FLAGS.items():
        settings.setdefault(name, value)
    for name in list(tensors):
        part, _, rest = name.partition("/")
        if part in ("params", "optimizer"):  # Adam's state goes by the name of its weight
            tensors[f"{part}/{_mapf_weight_name(rest)}"] = tensors.pop(name)
        elif part == "tasks" and name.endswith("/time"):
            tensors.setdefault(name.removesuffix("time") + "helped", np.zeros(tensors[name].shape, bool))


def _mapf_weight_name(name: str) -> str:
    """All but the heads is now the backbone's."""
    if name.startswith("heads."):
        return name
    name = re.sub(r"(?<=^sight\.layers\.)[0-5](?=\.)", lambda match: str(_MAPF_CONVOLUTIONS[int(match[0])]), name)
    for old, new in _MAPF_MODULES.items():
        if name.startswith(old):
            return "backbone." + new + name.removeprefix(old)
    return "backbone." + name
