"""The copy of the agent that each MPI rank plays with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from common.checkpoint import Tensors
from common.mpi_tools import Header, RankPool, join_job
from common.torch_tools import pick_device, restore, snapshot, threads
from envs.pixels.game_pool import closing_games


class AgentCopy:
    """The `Replica` of common/mpi_tools.py. It plays on one thread, without gradients."""

    def __init__(self, agent_type: Any, args_type: Any) -> None:
        self._agent_type = agent_type
        self._args_type = args_type
        self._settings: Header = {}
        self._agent: Any = None

    def pack(self, model: Any) -> tuple[Header, Tensors]:
        return model.args.to_settings(), snapshot(agent=model)

    def update(self, header: Header, tensors: Tensors) -> None:
        if header != self._settings:
            self._settings = header
            args = self._args_type(**header)
            with torch.random.fork_rng([]):  # on rank 0, training may be drawing from this generator
                self._agent = self._agent_type(args, args.game)
            if args.encode_on_device:
                self._agent.vision.to(pick_device(args.device))
        restore(tensors, agent=self._agent)

    def call(self, function: Callable[..., Tensors], *rows: np.ndarray, **options: Any) -> Tensors:
        episodes, *candidates = rows
        weights = [torch.from_numpy(each.astype(np.float32)) for each in candidates]
        with threads(1), torch.inference_mode():
            return function(self._agent, episodes, *weights, **options)


@contextmanager
def open_ranks(agent_type: Any, args_type: Any) -> Iterator[RankPool]:
    """`join_job`, after which each rank closes its games. Outside an MPI job, this process is the only rank."""
    with closing_games(), join_job(AgentCopy(agent_type, args_type)) as ranks:
        yield ranks
