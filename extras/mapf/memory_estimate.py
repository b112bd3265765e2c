"""The memory that mapf_ppo_ray.py needs."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from common import machine
from common.ray_tools import Cluster, planned_workers
from envs.mapf.views import NUM_PLANES
from extras.mapf.chunks import chunk_steps

_OTHER_BYTES_PER_AGENT_STEP = 170
_BYTES_PER_PROCESS = 2**28


class MemoryNeeds(NamedTuple):
    """In bytes."""

    rollouts: int  # of one iteration
    weights: int
    worlds: int  # of one worker
    acting: int  # the network's activations in one worker
    learning: int  # those of one chunk of a minibatch, with their gradients

    @property
    def object_store(self) -> int:
        return 3 * (self.rollouts + self.weights)

    def require_free(self, local_workers: int, learns_on_cpu: bool = True) -> None:
        """Refuse a run that may not fit on this machine."""
        learner = 4 * self.rollouts + 8 * self.weights + (self.learning if learns_on_cpu else 0)
        each_process = _BYTES_PER_PROCESS + 2 * self.weights + self.worlds
        needed = learner + (1 + local_workers) * each_process + max(local_workers, 1) * self.acting
        flags = "--num-envs, --num-steps, --num-agents, --num-workers, --view or --width"
        machine.require_memory(needed, machine.free_memory(), flags)


def plan_cluster(args: Any, network_type: Callable[[Any], nn.Module], device: torch.device, script: str) -> Cluster:
    """Refuse a run that cannot work, before anything is written. Returns Ray's cluster, not yet connected."""
    args.generator.check_room()
    memory = estimate(args, network_type)
    workers = planned_workers(args.ray_address, args.num_workers, args.num_tasks)
    memory.require_free(local_workers=0 if args.ray_address else workers, learns_on_cpu=device.type == "cpu")
    return Cluster(args.ray_address, args.num_workers, args.num_tasks, memory.object_store, Path(script))


def estimate(args: Any, network_type: Callable[[Any], nn.Module]) -> MemoryNeeds:
    with torch.device("meta"):  # shapes only
        num_parameters = sum(weight.numel() for weight in network_type(args).parameters())
    observation_bytes = NUM_PLANES * args.view**2 + args.rules.num_hints
    agent_steps = args.iteration_steps * args.num_agents
    cells = math.prod(side + max(args.view, 9) for side in args.generator.shape)
    bytes_per_cell = 2 * args.envs_per_task * (args.num_agents + 5) + 2 * args.num_envs
    chunk_rows = (
        min(chunk_steps(args, torch.device("cpu")), args.iteration_steps // args.num_minibatches) * args.num_agents
    )
    acting, learning = _activations_per_agent(args, observation_bytes)
    return MemoryNeeds(
        rollouts=agent_steps * (observation_bytes + _OTHER_BYTES_PER_AGENT_STEP),
        weights=4 * num_parameters,
        worlds=cells * bytes_per_cell,
        acting=4 * acting * args.envs_per_task * args.num_agents,
        learning=4 * learning * chunk_rows,
    )


def _activations_per_agent(args: Any, inputs: int) -> tuple[int, int]:
    """The most numbers held at once in acting and in learning. The factors are measured."""
    if args.network == "small":
        numbers = inputs + 4 * args.width + 8 * args.message_width
        return numbers, numbers + 3 * args.width
    feature_map = (args.view + 2) ** 2 * args.width // 4
    tokens = 17 * args.width + 9 * args.message_width
    return inputs + 2 * feature_map + 3 * tokens, inputs + 17 * feature_map + 5 * tokens
