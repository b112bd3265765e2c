"""The memory of pct_acktr.py: a rollout's activations on the device, and the simulator's arrays on the host."""

from typing import Any

import torch

from common import machine
from common.torch_tools import free_memory
from envs.packing.streams import Stream

_NETWORK_FLAGS = "--num-envs, --num-steps, --leaf-holder or --width"
_SIMULATOR_FLAGS = "--num-envs, --eval-episodes or the number of boxes that --bin holds"

_WAITING_BOX_BYTES = 56  # its row in a table of boxes to come
_PLACED_BOX_BYTES = 160  # a row in each of a bin's five tables
_COPIES_OF_BINS = 4  # the live arrays, two snapshots, and the smaller ones that they outgrew


def network_bytes(args: Any) -> int:
    """If every tree were full."""
    nodes = args.num_envs * args.num_steps * (args.leaf_holder + args.internal_holder + 1)
    floats_per_node = 100 + args.num_blocks * (12 * args.width + 2 * args.hidden_size)
    weights = args.num_blocks * (args.width + args.hidden_size) ** 2
    return 4 * (2 * nodes * floats_per_node + 20 * weights)


def simulator_bytes(args: Any, drawn: int, placed: int) -> int:
    """For episodes that draw up to `drawn` boxes in advance, and place up to `placed` of them."""
    steps_per_bin = args.total_timesteps // args.num_envs
    waiting = 2 * drawn * _WAITING_BOX_BYTES  # the table is made twice as long as the episode that outgrew it
    training = args.num_envs * (waiting + _COPIES_OF_BINS * _bin_bytes(placed, steps_per_bin))
    evaluation = args.eval_episodes * drawn * _WAITING_BOX_BYTES
    if 0 < args.eval_every <= args.num_iterations:  # playing the sequences copies them, and fills a bin with each
        evaluation = 3 * evaluation + 2 * args.eval_episodes * _bin_bytes(placed, placed)
    return training + evaluation


def _bin_bytes(capacity: int, steps: int) -> int:
    """A bin's tables begin with 32 rows, and double until they hold its boxes, its spaces and its height map."""
    when_full = max(capacity, min(2 * capacity, 512))  # a few boxes have more spaces than many, per box
    rows = min(when_full, 3 * steps)
    return max(32, 2 ** (rows - 1).bit_length()) * _PLACED_BOX_BYTES


def require_memory(args: Any, samples: list[Stream], device: torch.device) -> None:
    """Refuse a run of these `args` that may not fit, and name the flags that would help most.

    The size of an episode is judged by these `samples` of the task.
    """
    network = network_bytes(args)
    simulator = simulator_bytes(args, *args.task.episode_size(samples))
    if device.type == "cpu":
        flags = _NETWORK_FLAGS if network > simulator else _SIMULATOR_FLAGS
        machine.require_memory(network + simulator, free_memory(device), flags)
    else:
        machine.require_memory(network, free_memory(device), _NETWORK_FLAGS)
        machine.require_memory(simulator, machine.free_memory(), _SIMULATOR_FLAGS)
