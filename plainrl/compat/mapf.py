"""Earlier names of mapf_ppo_ray.py, as adapters on today's code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import mapf_ppo_ray as script
from common import machine
from common.checkpoint import Tensors
from common.ray_session import connect_to_ray, planned_workers
from common.torch_tools import named_arrays, state
from common.torch_tools.devices import seeded
from envs.mapf.baselines import Policy
from envs.mapf.charts import episode_charts, level_histogram
from envs.mapf.episodes import Episodes
from envs.mapf.worlds import Observation, Worlds
from mapf_ppo_ray import Args

# ---------------------------------------------------------------------------------------------------------- model

attention_heads = property(lambda block: block.head_shape[0])


class Convolutions(script.ObservationEncoder):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


class Prediction(NamedTuple):
    moves: Tensor
    levels: Tensor
    values: Tensor
    blocking: Tensor

    def moves_given(self, level: Tensor) -> Tensor:
        return script.NetworkOutput(*self).action_logits_given(level)


_RENAMED = {
    "sight": "observation_encoder",
    "vector": "vector_encoder",
    "listen": "message_encoder",
    "summary": "semantic_transformer",
}


class Network(script.ActorCritic):
    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(_RENAMED.get(name, name))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(_RENAMED.get(name, name), value)

    def forward(self, seen: Observation) -> Prediction:  # type: ignore[override]
        return Prediction(*super().forward(seen))


class _AsActorCritic:
    """Any network that returns a `Prediction`, as today's functions call it."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.device = next(network.parameters()).device

    def __call__(self, observation: Observation) -> script.NetworkOutput:
        return script.NetworkOutput(*self._network(observation))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)


def _adapted(network: Network) -> Any:
    return _AsActorCritic(network)


def make_network(args: Args, weights: Tensors | None = None) -> Network:
    with seeded(args.seed):
        network = Network(args)
    if weights is not None:
        load_weights(network, weights)
    return network


def load_weights(network: Network, tensors: Tensors) -> None:
    state.restore(tensors, "use its --preset, widths, --view, --hints and --svo-hold", params=network)


# --------------------------------------------------------------------------------------------------------- acting


class Decision(NamedTuple):
    level: np.ndarray
    chosen: np.ndarray
    svo: np.ndarray
    log_probs: np.ndarray
    level_log_probs: np.ndarray
    values: np.ndarray


def decide(args: Args, network: Network, worlds: Worlds, seen: Observation, rng: np.random.Generator) -> Decision:
    output = script.apply_policy(args, _adapted(network), worlds, seen, worlds.held, rng)
    worlds.held[:] = output.held_level
    return Decision(
        level=output.level,
        chosen=output.level_sampled,
        svo=output.svo_probs,
        log_probs=output.action_log_probs,
        level_log_probs=output.svo_log_probs,
        values=output.value,
    )


def as_policy(args: Args, network: Network, sample: bool = True) -> Policy:
    def policy(worlds: Worlds, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        seen = worlds.observe()
        decision = decide(args, network, worlds, seen, rng)
        return script.score_actions(decision.log_probs, seen.frame, sample, rng), decision.svo

    return policy


class Steps(NamedTuple):
    action: Any
    level: Any
    chosen: Any
    log_prob: Any
    valid: Any
    blocking: Any
    value: Any
    advantage: Any


class Rollout(NamedTuple):
    seen: Observation
    steps: Steps
    episodes: np.ndarray


def _as_rollout(result: script.TaskResult) -> Rollout:
    batch = result.batch
    steps = Steps(
        action=batch.action,
        level=batch.level,
        chosen=batch.level_sampled,
        log_prob=batch.log_prob,
        valid=batch.valid_actions,
        blocking=batch.blocking,
        value=batch.value,
        advantage=batch.advantage,
    )
    return Rollout(batch.observation, steps, result.episodes)


def _as_batch(seen: Any, steps: Steps) -> script.Batch:
    return script.Batch(
        observation=seen,
        action=steps.action,
        fallbacks=steps.action[..., None][..., :0],  # none
        taught=steps.action < 0,  # nowhere
        level=steps.level,
        level_sampled=steps.chosen,
        log_prob=steps.log_prob,
        value=steps.value,
        advantage=steps.advantage,
        valid_actions=steps.valid,
        blocking=steps.blocking,
    )


def _on_policy(args: Args) -> Args:
    """`Steps` has no room for what a teacher or the shield did."""
    return replace(args, imitation_timesteps=0, repair_after=0, shield_share=0.0)


def play(args: Args, network: Network, episodes: Episodes, rng: np.random.Generator) -> Rollout:
    result = script.rollout(_on_policy(args), _adapted(network), episodes, episodes.worlds.held, rng)
    episodes.worlds.held[:] = result.task_state["held"]
    return _as_rollout(result)


class Worker:
    def __init__(self, args: Args) -> None:
        machine.reuse_freed_memory()
        self.args = args
        self.network = make_network(args)
        self.episodes = script.make_env(args)

    def run(self, weights: Tensors, saved: Tensors, iteration: int, task: int) -> tuple[Rollout, Tensors]:
        torch.set_num_threads(1)
        rng = np.random.default_rng([self.args.seed, 1, iteration, task])
        load_weights(self.network, weights)
        if saved:
            self.episodes.restore(saved)
        else:
            self.episodes.restart(np.ones(self.args.envs_per_task, bool), rng)
        return play(self.args, self.network, self.episodes, rng), self.episodes.tensors()


Collect = Callable[[Tensors, Sequence[Tensors], int], list[tuple[Rollout, Tensors]]]


def count_workers(args: Args) -> int:
    return planned_workers(args.ray_address, args.num_workers, args.num_tasks)


@contextmanager
def workers(args: Args, waiting: Callable[[], None] = lambda: None) -> Iterator[Collect]:
    store_bytes = script.estimate_memory(args).object_store
    with connect_to_ray(args.ray_address, count_workers(args), store_bytes, Path(script.__file__)) as ray:
        started = script.start_workers(_on_policy(args), ray)

        def collect(weights: Tensors, saved: Sequence[Tensors], iteration: int) -> list[tuple[Rollout, Tensors]]:
            results = script.collect_rollouts(ray, started, weights, saved, iteration, lambda _: waiting())
            return [(_as_rollout(result), result.task_state) for result in results]

        yield collect


# ------------------------------------------------------------------------------------------------------- learning


def _released_terms(terms: dict[str, Any]) -> dict[str, Any]:
    return {name: term for name, term in terms.items() if not name.endswith(("imitation_loss", "correction_loss"))}


def ppo_loss(args: Args, prediction: Prediction, steps: Steps, scaled_advantage: Tensor) -> dict[str, Tensor]:
    """Here `steps.chosen` holds the weights of the levels."""
    batch = _as_batch(None, steps._replace(chosen=steps.chosen != 0))
    terms = script.smp3o_loss(args, script.NetworkOutput(*prediction), batch, scaled_advantage, steps.chosen)
    return _released_terms(terms)


def minibatch_gradient(
    args: Args, network: Network, seen: Observation, steps: Steps, waiting: Callable[[], None] = lambda: None
) -> dict[str, Tensor]:
    return _released_terms(script.accumulate_gradient(args, _adapted(network), _as_batch(seen, steps), waiting))


def join(parts: Sequence[Any], device: torch.device) -> Any:
    return named_arrays.as_tensors(named_arrays.concatenate(parts), device)


def update(
    args: Args,
    network: Network,
    optimizer: torch.optim.Adam,
    rollouts: Sequence[Rollout],
    iteration: int,
    tick: Callable[[float], None],
) -> dict[str, float]:
    torch.set_num_threads(args.num_threads or machine.default_threads())
    batch = named_arrays.concatenate([_as_batch(each.seen, each.steps) for each in rollouts])
    return _released_terms(script.ppo_update(args, _adapted(network), optimizer, batch, iteration, tick))


def rollout_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    steps = named_arrays.concatenate([each.steps for each in rollouts])
    metrics = episode_charts(np.concatenate([each.episodes for each in rollouts]))
    return metrics | level_histogram("svo", steps.level) | level_histogram("svo_chosen", steps.level[steps.chosen])


def snapshot(network: Network, optimizer: torch.optim.Adam, tasks: Sequence[Tensors]) -> Tensors:
    """The optimiser was given bare parameters, yet its state is saved under their names."""
    moments = {name: optimizer.state.get(weight, {}) for name, weight in state.stored_parameters(network)}
    return state.snapshot(params=network, optimizer=moments, tasks=tasks)


def restore(network: Network, optimizer: torch.optim.Adam, tensors: Tensors) -> None:
    load_weights(network, tensors)
    by_name = torch.optim.Adam(state.stored_parameters(network))
    state.restore(tensors, optimizer=by_name)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_name.state_dict()["state"]})


def memory_needs(args: Args) -> tuple[int, int, int]:
    needs = script.estimate_memory(args)
    return needs.rollouts, needs.weights, needs.worlds


def check_memory(args: Args) -> None:
    script.estimate_memory(args).require_free(0 if args.ray_address else count_workers(args))
