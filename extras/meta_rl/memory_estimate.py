"""An upper estimate of what meta-RL's weights, one update and the rollout hold. The replay buffer checks itself."""

import math
from typing import Any

from common import machine
from envs.trial_rows import TrialShape


def require_memory(args: Any, shape: TrialShape, free: float) -> None:
    """Refuse the script's `args` if they may need more than `free` bytes. The terms count float32 numbers."""
    window_rows = min(args.max_seq_len or shape.max_steps, shape.max_steps) + 1
    heads = args.num_critics + 1

    per_channel = 40 if args.seq_model == "mamba" else 3 * args.expansion + 16
    sequence_activations = args.num_layers * args.width * per_channel
    if args.seq_model == "mamba":  # the backward pass holds one layer's states and decays
        sequence_activations += 5 * args.width * args.state_size
    pixels = sum(math.prod(picture.shape[:2]) * (40 + 4 * picture.shape[2]) for picture in shape.pictures)
    num_inputs = 2 * shape.observation_size * (1 + 2 * args.frequencies) + shape.num_actions
    input_activations = 3 * shape.row_size + 3 * num_inputs + pixels
    if args.two_hot:
        head_activations = 4 * heads * (args.head_width + args.num_bins) * len(args.gammas)
    else:
        head_activations = 4 * heads * args.head_width * (1 if shape.is_single_choice else 2 * len(args.gammas))
    head_activations += 6 * heads * len(args.gammas) * shape.num_actions
    learning = args.batch_size * window_rows * (input_activations + sequence_activations + head_activations)

    sequence_weights = args.num_layers * args.width**2 * (2 * args.expansion + 6)
    head_weights = heads * args.head_width * (args.head_width + args.width + len(args.gammas) * shape.num_actions)
    input_weights = args.width * (num_inputs + pixels // 10)
    weights = 10 * (input_weights + sequence_weights + head_weights)  # with gradients, Adam's moments and snapshots

    kv_cache = 2 * window_rows * args.num_layers * args.width
    acting = args.num_envs * (math.prod(shape.rows) + kv_cache)

    flags = "--batch-size, --max-seq-len, --width or --num-envs"
    machine.require_memory(4 * (learning + weights + acting), free, flags)
    args.task.require_room(args.eval_episodes, "eval_episodes")
