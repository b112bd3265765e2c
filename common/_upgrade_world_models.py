"""World Models' runs of format 1."""

from typing import Any

# What a run had that is older than these flags.
_WORLD_MODELS_FLAGS = dict(
    env_kwargs=None, render_frames=False, layer_norm=False, normalize_rewards=False, collect_per_task=None,
    average_decay=0.0,
)  # fmt: skip

# The digests of V, M and C hash tensors in their order and without their names, so these leave them valid.
_WORLD_MODELS_NAMES = {
    "/seals": "/digests",
    "/vision.judge.": "/vision.discriminator.",
    "coder.glow.": "coder.fire.",
    "/vision.glow_logvar": "/vision.fire_logvar",
    "/memory.starts": "/memory.starts.rows",
    "/memory.gate_norm.": "/memory.lstm.gate_norm.",
    "/memory.cell_norm.": "/memory.lstm.cell_norm.",
    "/controller.centre": "/controller.pca.centre",
    "/controller.basis": "/controller.pca.basis",
}


def upgrade(settings: dict[str, Any], progress: dict[str, Any], tensors: dict[str, Any]) -> None:
    for name, value in _WORLD_MODELS_FLAGS.items():
        settings.setdefault(name, value)
    for name in list(tensors):
        tensor = tensors.pop(name)
        for old, new in _WORLD_MODELS_NAMES.items():
            name = name.replace(old, new)
        is_idle_pca = "/controller.pca." in name and not settings["components"]
        is_idle_average = name == "strategy/average" and not settings["average_decay"]
        if not (is_idle_pca or is_idle_average):
            tensors[name] = tensor
