"""Broadcasting a torch agent to MPI ranks, and mapping a script's functions over episodes there."""

import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from common.checkpoint import Tensors
from common.flags import RunArgs
from common.mpi_job import Ranks, Request, join_job
from common.torch_tools import restore, snapshot, threads

__all__ = ["RankPool", "open_ranks"]

_local_functions: dict[str, Callable[..., Tensors]] = {}  # rank 0 needs no import to find what it was given


class RankPool:
    """Rank 0's handle on all ranks, itself included. Each rank holds a copy of the agent last broadcast."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.size = ranks.size
        self.on_progress: Callable[[float], Any] = lambda _: None  # hears the share of a `map` that is done

    def broadcast(self, agent: Any) -> None:
        """Give every rank the agent as it is now. Later changes reach the ranks only with another broadcast."""
        self._ranks.map({"settings": agent.args.to_settings()}, snapshot(agent=agent), self.size)

    def map(
        self,
        function: Callable[..., Tensors],
        episodes: Any,
        task_size: int,
        candidates: np.ndarray | None = None,
        **options: Any,
    ) -> dict[str, np.ndarray]:
        """Scatter `episodes`, an array of seeds or numbers, over the ranks, and gather the results in its shape.

        For each task of B <= `task_size` episodes, a rank calls `function(agent, episodes [B], **options)`, on one
        thread and without gradients. It returns a dict of arrays [B, ...]. The tasks do not depend on the number of
        ranks, so neither do the results.

        With `candidates` [P, N], candidate i plays the i-th of P equal parts of `episodes`, and the call is
        `function(agent, episodes [B], weights [B, N], **options)`.

        The function travels by its name, so it must be at the top level of its file. Options are JSON values.
        """
        episodes = np.asarray(episodes)
        tasks = math.ceil(episodes.size / task_size)
        order = np.arange(episodes.size)
        tensors = {}
        if candidates is not None:
            if len(candidates) > 1:  # a good candidate's episodes are all long, so they are spread over the tasks
                order = np.argsort(order % tasks, kind="stable")
            tensors["candidates"] = candidates
            tensors["candidate_of_episode"] = order * len(candidates) // episodes.size
        tensors["episodes"] = episodes.ravel()[order]
        request = {
            "function": f"{function.__module__}:{function.__qualname__}",
            "task_size": task_size,
            "options": options,
        }
        _local_functions[str(request["function"])] = function
        results = self._ranks.map(request, tensors, tasks, self.on_progress)
        gathered = {}
        for name in results[0]:
            values = np.concatenate([result[name] for result in results])[order.argsort()]
            gathered[name] = values.reshape(*episodes.shape, *values.shape[1:])
        return gathered


class PoolWorker:
    """One rank's side of `broadcast` and `map`."""

    def __init__(self, agent_type: Callable[[Any], Any], args_type: type[RunArgs]) -> None:
        self._agent_type = agent_type
        self._args_type = args_type
        self._settings = None
        self._agent: Any = None

    def __call__(self, request: Request, tensors: Tensors, tasks: Iterable[int]) -> Iterator[Tensors]:
        for task in tasks:
            if "settings" in request:
                self._receive_agent(request["settings"], tensors)
                yield {}
            else:
                yield self._run(request, tensors, task)

    def _receive_agent(self, settings: Any, tensors: Tensors) -> None:
        if settings != self._settings:
            self._settings = settings
            with torch.random.fork_rng([]):  # on rank 0, training may be drawing from this generator
                self._agent = self._agent_type(self._args_type.from_settings(settings))
        restore(tensors, agent=self._agent)

    def _run(self, request: Request, tensors: Tensors, task: int) -> Tensors:
        function = _local_functions.get(request["function"]) or pkgutil.resolve_name(request["function"])
        part = slice(task * request["task_size"], (task + 1) * request["task_size"])
        rows: list[Any] = [tensors["episodes"][part]]
        if "candidates" in tensors:
            weights = tensors["candidates"][tensors["candidate_of_episode"][part]]
            rows.append(torch.from_numpy(weights.astype(np.float32)))
        with threads(1), torch.inference_mode():
            return function(self._agent, *rows, **request["options"])


@contextmanager
def open_ranks(agent_type: Callable[[Any], Any], args_type: type[RunArgs]) -> Iterator[RankPool]:
    """Only rank 0 enters the block. The others serve its `broadcast` and `map` until it leaves, and then exit.

    A rank builds its copy of an agent as `agent_type(args)`. Outside an MPI job, this process is the only rank.
    """
    with join_job(PoolWorker(agent_type, args_type)) as ranks:
        yield RankPool(ranks)
