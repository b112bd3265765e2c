"""The memory of es_world_models_mpi.py: rank 0's training, and what each rank holds while it plays."""

import math
from typing import Any

from common import machine

FRAME_BYTES = 64 * 64 * 3


def frame_bytes(args: Any) -> int:
    return 4 * args.game.num_values or sum(part.num_bytes for part in args.game.parts) or FRAME_BYTES


def episode_steps(args: Any) -> int:
    """The decisions in a collected episode."""
    frames = args.collect_step_limit if args.collect_steps else args.dream_limit
    if args.env_id == "doom":
        frames = min(frames, 700)  # few collecting players live longer
    elif args.game.ends_soon and not (args.collect_steps or args.max_steps):
        frames = 200
    return math.ceil(frames / args.action_repeat)


def require_memory(args: Any, model: Any, ranks: int) -> None:
    """Refuse a run that may not fit. `model` may be on the meta device. At most a rank for each core is counted."""
    agent = 4 * sum(tensor.numel() for tensor in model.state_dict().values())
    controller_weights = len(model.controller.weights)
    steps = episode_steps(args)
    episode = steps * frame_bytes(args)
    vae = 2 * args.episodes_per_iteration * episode + args.vision_batch * args.vision_width * 2**17
    mdn_rnn = args.memory_batch * steps * 48 * (args.memory_width + args.mixtures * args.latent_size)
    search = 32 * controller_weights * args.population + 64 * args.population * args.episodes_per_candidate
    if args.optimizer == "cma":
        search += 32 * controller_weights**2
    rank = 2**28 + 3 * agent + 2 * args.episodes_per_task * episode + 16 * args.dreams_per_task * controller_weights
    needed = 12 * agent + max(vae, mdn_rnn) + search + min(ranks, machine.cores()) * rank
    flags = "--collect-steps, --episodes-per-iteration, --episodes-per-task, --population, --num-workers, "
    flags += "or the batches and widths"
    machine.require_memory(needed, machine.free_memory(), flags)
