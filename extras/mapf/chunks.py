"""Gradient accumulation, which bounds the memory of an update and keeps a CPU's work in its cache."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from common.run import tick
from extras.mapf.trees import tree_map


def chunk_steps(args: Any, device: torch.device) -> int:
    """The number of world-steps that go through the network at once."""
    agent_steps = 512 if args.network == "paper" and device.type == "cpu" else 16_384
    return max(agent_steps // args.num_agents, 1)


def backward_in_chunks(
    loss: Callable[..., dict[str, Tensor]], args: Any, network: Any, *inputs: Any
) -> dict[str, Tensor]:
    """Backpropagate `loss(args, network, *inputs)["total"]`, and return all its terms. Each is a mean over rows."""
    size = len(inputs[-1])
    chunk_size = chunk_steps(args, network.device)
    means: dict[str, Tensor] = {}
    for start in range(0, size, chunk_size):
        tick()  # lets Ctrl-C stop the run
        take_rows = itemgetter(slice(start, start + chunk_size))
        chunk = [tree_map(take_rows, each) for each in inputs]
        terms = loss(args, network, *chunk)
        share = len(chunk[-1]) / size
        (share * terms["total"]).backward()
        for name, term in terms.items():
            means[name] = means.get(name, 0) + share * term.detach()
    return means
