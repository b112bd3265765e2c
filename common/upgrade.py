"""The migration of stored runs from format 1 to format 2. Files are upgraded as they are read, and never rewritten.

Format 1 is that of the releases 3ac3909 and 3955285. The first had fewer flags, and saved no spaces and no script.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from common.files import digest

FORMAT_VERSION = 2

Fields = dict[str, Any]

_BUILT_IN = ("MemoryChain", "MetaFrozenLake", "carracing", "doom")
_IDS_OF_BOTH = ("Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1")

_SCRIPTS_OF_3955285 = {
    "b23da79f9c1258f6f5af14d7fcb3aaa9805bbbc6b878cb48d312c6740c6639b2": "ppo_trxl_jax.py",
    "25aeb3c77420a5bb32ead695c56f120c536af0549f3f50415287a00145675cb8": "meta_rl_amago_style.py",
    "badf44feb27062c3dfb072fb7fdb5e8a6780f5c05541b37fd98b931df57189f8": "mapf_ppo_ray.py",
    "256837e606248ea4eb077f09083b4ba98275ea339b760c7742b654c3fdeddb7e": "es_world_models_mpi.py",
    "6c890be6353d904b5d9528ea1a53b4b74aaf8b453eea01b44fe2a43c9aa36cfc": "pct_acktr.py",
}


def upgrade_config(config: Fields, read_progress: Callable[[], Fields] = dict) -> None:
    """A run folder's config.json, in place. `read_progress` gives that of the run's checkpoint, if it has one."""
    if config["format"] == 1:
        _adopt_stock_scripts(config)
        if config["args"].get("env_id") in _IDS_OF_BOTH:
            progress = read_progress()
            _name_simulator(config["args"], _played_jax(progress) if progress else "gymnax" in config["packages"])
        _upgrade_method(config["args"], tensors={})


def upgrade_checkpoint(header: Fields, tensors: Fields) -> None:
    """In place. There are no `tensors` if only the header was read."""
    if header["format"] == 1:
        _adopt_stock_scripts(header["progress"])
        _name_simulator(header["settings"], _played_jax(header["progress"]))
        _upgrade_method(header["settings"], tensors)
        header["progress"]["best_by_evaluation"] = bool(header["settings"].keys() & {"k_episodes", "mixtures"})
        if spaces := header["progress"].get("spaces"):
            spaces["num_bits"] = spaces.pop("num_flags", 0)
            spaces.pop("input_scale", None)
            spaces.setdefault("picture_ranges", [spaces.pop("picture_range", None)])
            spaces.setdefault("old_rules", header["settings"].get("old_rules", False))


def _played_jax(progress: Fields) -> bool:
    """3ac3909 saved no spaces, and its PPO played nothing else."""
    return (progress.get("spaces") or {}).get("is_jax", True)


def _name_simulator(settings: Fields, played_jax: bool) -> None:
    """PPO took an id that both have from gymnax, if that was installed and no flag said otherwise."""
    prefers_gymnax = "window_grad" in settings and settings.pop("prefer_gymnax", "old_rules" not in settings)
    if prefers_gymnax and played_jax and settings.get("env_id") in _IDS_OF_BOTH:
        settings["env_id"] = f"gymnax:{settings['env_id']}"


def _keep_old_rules(settings: Fields) -> None:
    """A run on a user's environment goes on with the task that it was trained on:

    - A mask counts only in the info, and the wrappers that normalise are accepted.
    - PPO's --time-limit can only lower the environment's own.
    - Meta-RL and World Models cut an episode without a limit at 1,000 steps, and an action without bounds at -1 and 1.
    - Meta-RL's seeds have 32 bits, and its rewards keep their unit.
    - World Models sees only the first picture, and takes one without bounds to lie between 0 and 1.
    """
    env_id = settings.get("env_id", "MemoryChain")
    _add_missing(settings, old_rules=env_id not in _BUILT_IN and not env_id.startswith("Craftax"))


def _adopt_stock_scripts(fields: Fields) -> None:
    """A run of an unedited script of that release is today's script's own."""
    for record in filter(None, [fields.get("script"), *fields.get("earlier_scripts", [])]):
        if name := _SCRIPTS_OF_3955285.get(record["sha256"]):
            record.update(name=name, sha256=digest(Path(__file__).parents[1] / name))


def _upgrade_method(settings: Fields, tensors: Fields) -> None:
    """A method is known by a flag that only it has, since a user's copy may have renamed it."""
    if "run_dir" in settings:
        _add_missing(settings, load_partly=False)
    if "window_grad" in settings:
        _upgrade_ppo(settings, tensors)
    elif "k_episodes" in settings:
        _upgrade_meta_rl(settings, tensors)
    elif "svo" in settings:
        _upgrade_path_finding(settings, tensors)
    elif "mixtures" in settings:
        _upgrade_world_models(settings, tensors)
    elif "leaf_holder" in settings:
        _add_missing(settings, outlook=False)
        _rename(tensors, _PACKING_NAMES)


def _add_missing(settings: Fields, **values: Any) -> None:
    """What a run of 3ac3909 had in the place of newer flags."""
    settings.update(values | settings)


def _rename(tensors: Fields, replacements: dict[str, str]) -> None:
    """Apply each regular expression in turn to every name."""
    before = dict(tensors)
    tensors.clear()
    for name, tensor in before.items():
        for old, new in replacements.items():
            name = re.sub(old, new, name)
        tensors[name] = tensor


def _upgrade_ppo(settings: Fields, tensors: Fields) -> None:
    _add_missing(settings, env_kwargs=None, prefer_numba=False)
    settings.pop("prefer_gymnax", None)
    _keep_old_rules(settings)
    _add_missing(settings, normalize_observations=False, normalize_rewards=False, advantage_eps=1e-8)
    _add_missing(settings, tile_width=0, frame_width=0, dynamics_coef=0.0)
    settings["flatten_pictures"] = not settings.pop("conv_encoder", False)

    _rename(tensors, {"^(learner|actors)/": "", "/statistics/(?=values/|pictures/)": "/encoder/statistics/"})
    if "memory" in tensors:  # each layer now has its own array
        memory = tensors.pop("memory")
        tensors.update({f"memory/{layer}": memory[:, layer] for layer in range(memory.shape[1])})
    if "previous" in tensors:  # the previous action and reward are now a part of the observation
        values = "episodes/observation/values"
        tensors[values] = np.hstack([tensors[values], tensors.pop("previous")])


_META_RL_NAMES = {
    "^replay/": "replay_buffer/",
    r"^params/input_norm\.": "params/inputs.norm.",
    r"^params/picture_encoders\.": "params/inputs.picture_encoders.",
    r"^params/sequence\.table\.": "params/sequence.position_embedding.",
    r"^(params/sequence\.layers\.\d+)\.norms\.0": r"\1.attention_norm",
    r"^(params/sequence\.layers\.\d+)\.norms\.1": r"\1.extra_attention_norm",
    r"^(params/sequence\.layers\.\d+)\.norms\.2": r"\1.mlp_norm",
    r"^(params/sequence\.layers\.\d+)\.norms\.3": r"\1.extra_mlp_norm",
    r"^(params/sequence\.blocks\.\d+)\.widen": r"\1.in_projection",
    r"^(params/sequence\.blocks\.\d+)\.narrow": r"\1.out_projection",
    r"^(params/sequence\.blocks\.\d+)\.taps": r"\1.conv_weight",
    r"^(params/sequence\.blocks\.\d+)\.tap_bias": r"\1.conv_bias",
}


def _upgrade_meta_rl(settings: Fields, tensors: Fields) -> None:
    if "env_kwargs" not in settings and settings.get("env_id", "MetaFrozenLake") != "MetaFrozenLake":
        # 3ac3909 played single episodes, whatever it recorded, and knew neither action masks nor reset_task().
        settings.update(k_episodes=1, max_episode_steps=None, use_action_mask=False, use_reset_task=False)
        settings.update(lake_size=5, hard_mode=False, recover_mode=False, slip_chance=0.0)
    _add_missing(settings, env_kwargs=None, normalize_inputs=False, greedy_eval=False, greedy_rollouts=False)
    _keep_old_rules(settings)

    _rename(tensors, _META_RL_NAMES)
    if "trials/actions" in tensors and "trials/time" not in tensors:  # the actions were padded with -1
        tensors["trials/time"] = (tensors["trials/actions"] >= 0).sum(1)
    if "replay_buffer/epochs" in tensors:
        tensors.setdefault("replay_buffer/checksums", np.zeros(0, np.int64))


_PATH_FINDING_NAMES = {
    r"^(params|optimizer)/(?!heads\.)": r"\1/backbone.",  # Adam's state goes by the name of its weight
    # The convolutions now count the activations and poolings between them.
    **{rf"/backbone\.sight\.layers\.{old}\.": f"/backbone.observation_encoder.layers.{new}."
       for old, new in enumerate((0, 2, 4, 7, 9, 11))},
    r"/backbone\.sight\.": "/backbone.observation_encoder.",
    r"/backbone\.vector\.": "/backbone.vector_encoder.",
    r"/backbone\.listen\.among\.": "/backbone.message_encoder.self_attention.",
    r"/backbone\.listen\.across\.": "/backbone.message_encoder.cross_attention.",
    r"/backbone\.summary\.": "/backbone.semantic_transformer.",
}  # fmt: skip


def _upgrade_path_finding(settings: Fields, tensors: Fields) -> None:
    _add_missing(settings, swap_hints=False, imitation_timesteps=0, repair_after=0)
    _add_missing(settings, shield_share=0.0, correction_coef=0.0)

    _rename(tensors, _PATH_FINDING_NAMES)
    for name in [name for name in tensors if name.startswith("tasks/") and name.endswith("/time")]:
        tensors.setdefault(name.removesuffix("time") + "helped", np.zeros(tensors[name].shape, bool))


# The digests of V, M and C hash tensors in their order and without their names, so these leave them valid.
_WORLD_MODELS_NAMES = {
    "^strategy/": "es/",
    "^adam/(vision|memory)/": r"\1_optimizer/",
    "/seals": "/digests",
    r"/vision\.judge\.": "/vision.discriminator.",
    r"coder\.glow\.": "coder.fire.",
    r"/vision\.glow_logvar": "/vision.fire_logvar",
    r"/memory\.starts": "/memory.starts.rows",
    r"/memory\.(gate_norm|cell_norm)\.": r"/memory.lstm.\1.",
    r"/controller\.(centre|basis)": r"/controller.pca.\1",
}


def _upgrade_world_models(settings: Fields, tensors: Fields) -> None:
    _add_missing(settings, env_kwargs=None, render_frames=False, collect_per_task=None)
    _add_missing(settings, layer_norm=False, normalize_rewards=False, average_decay=0.0, latent_per_picture=0)
    _keep_old_rules(settings)

    _rename(tensors, _WORLD_MODELS_NAMES)
    for name in list(tensors):
        is_idle_pca = "/controller.pca." in name and not settings["components"]
        is_idle_average = name == "es/average" and not settings["average_decay"]
        if is_idle_pca or is_idle_average:
            del tensors[name]
    if len(tensors.get("es/costs", ())):  # a CMA search that has begun can only be replayed by the rule that it had
        tensors["es/cumulative"] = np.array(False)


_PACKING_NAMES = {
    "^episodes/": "envs/",
    "^optimizer/(.*)/(step|exp_avg|exp_avg_sq)$": r"optimizer/adam/\1/\2",
    "^optimizer/(.*)/momentum$": r"optimizer/velocity/\1",
    "^(optimizer/.*/[AG])/(values|vectors)$": r"\1/eigen\2",
    "^(optimizer/.*/[AG])$": r"\1/matrix",
    "^optimizer/(.*)/A/": r"optimizer/a/\1/",
    "^optimizer/(.*)/G/": r"optimizer/g/\1/",
}
