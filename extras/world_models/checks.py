"""What is checked against the game and the machine before a run begins."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from common.errors import import_optional, require
from common.flags import Needs, Range, note_idle_flags
from common.messages import say
from common.torch_tools import pick_device
from extras.world_models.dataset import first_collected
from extras.world_models.episodes import EpisodeStore
from extras.world_models.memory_estimate import episode_steps, frame_bytes, require_memory

_VAE_FLAGS = (
    "vision latent_size vision_width vision_epochs vision_batch vision_learning_rate kl_tolerance bright_weight "
    "sample_latent"
)


def fit_to_game(args: Any) -> Any:
    """A vector observation takes the place of z. Beside pictures, it follows their latents."""
    if args.game.parts:
        each = args.latent_per_picture or args.latent_size
        total = sum(each if part.is_picture else part.shape[0] for part in args.game.parts)
        args = replace(args, latent_size=total, latent_per_picture=each)
    size = args.game.num_values
    if not size:
        require(args.vision != "none", f"{args.env_id} shows frames, which need a V: choose another --vision")
        Range(0, args.input_size).check("components", args.components)
        return args
    # V's flags have no effect here. Once --vision is none, as after the line below, that is not said again.
    note_idle_flags([Needs("frames", args.vision == "none", _VAE_FLAGS)])
    args = replace(args, vision="none", latent_size=size, vision_epochs=1, sample_latent=False)
    if args.components > args.input_size:
        say(f"note: C has only {args.input_size} inputs, and so as many --components")
    return replace(args, components=min(args.components, args.input_size))


def check_training(args: Any, agent_type: Any, num_ranks: int) -> None:
    """Refuse a run that cannot work, and say what the game's author may not expect."""
    note_idle_flags([Needs("a GPU", pick_device(args.device).type != "cpu", "encode_on_device")])
    notices = args.game.check(args.collect_policy)
    if facts := args.game.facts:
        if max(args.episodes_per_task, args.collect_per_task or 1) > 1:
            facts.require_copies("--episodes-per-task 1 --collect-per-task 1")
        if args.step_limit > args.game.step_bound:
            facts.require_an_end()
    if args.optimizer == "cma":
        import_optional("cma", "--optimizer cma")
    with torch.device("meta"):  # shapes without memory
        require_memory(args, agent_type(args, args.game), num_ranks)
    require_disk_space(args)
    for notice in notices:
        say(f"note: {notice}")


def require_disk_space(args: Any) -> None:
    """Refuse a run whose episodes would fill the disk."""
    later_rounds = math.ceil(args.generations / (args.round_generations or args.generations)) - 1
    planned = range(first_collected(args), args.collect_episodes + later_rounds * args.round_episodes)
    store = EpisodeStore(Path(args.run_dir or "runs") / "episodes")
    present = sum(number in planned for number in store.numbers())
    store.require_room(len(planned) - present, episode_steps(args), frame_bytes(args) + 4 * args.latent_size)
