"""What `eval` needs beside the script's rollout: the agent to score, the baselines, a progress bar and the report."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from common.checkpoint import BUNDLED_POLICIES, Tensors, load_checkpoint
from common.errors import require
from common.files import check_output_path
from common.flags import Needs, note_idle_flags
from common.logs import mean_and_error
from common.machine import idle_worker_notes
from common.messages import progress_bar, say
from common.mpi_tools import RankPool
from envs.gym.naming import env_changes
from envs.pixels.baselines import play_baseline
from envs.pixels.catalog import require_same_spaces
from envs.pixels.game_pool import close_games, reset_games
from envs.pixels.interface import Game
from envs.pixels.spec import GameSpec
from extras.world_models.agent_parts import restore_agent
from extras.world_models.checks import fit_to_game
from extras.world_models.seeds import make_rng

_PRETRAINED = {
    "carracing": BUNDLED_POLICIES / "world_models_car.safetensors",
    "doom": BUNDLED_POLICIES / "world_models_doom.safetensors",
}


def agent_to_evaluate(args: Any, agent_type: Any, args_type: Any) -> Any:
    """A baseline needs only an agent's flags, so for a game without a bundled policy an untrained one will do."""
    env_id = args.env_id or args_type.env_id
    path = args.checkpoint or _PRETRAINED.get(env_id)
    if path is None:
        untrained = fit_to_game(
            args_type(preset="cpu", env_id=env_id, env_kwargs=args.env_kwargs, max_steps=args.max_steps)
        )
        require(args.policy != "trained", f"no policy is bundled for {env_id}: give --checkpoint")
        return agent_type(untrained, untrained.game)

    checkpoint = load_checkpoint(path, args_type.method)
    saved_id = checkpoint.settings["env_id"]
    require(args.env_id in (None, saved_id), f"{path} plays {saved_id}, not {args.env_id}: drop --env-id")
    settings = checkpoint.settings | env_changes(checkpoint.settings, args)
    return restore_agent(agent_type, args_type, checkpoint._replace(settings=settings), source=path)


@contextmanager
def evaluating(args: Any, agent: Any, ranks: RankPool) -> Iterator[None]:
    """Refuse flags that do not fit the game, and show the ranks' progress in a bar."""
    if args.video:
        check_output_path(args.video, "--video", ".gif", args=args)
    game = agent.args.game
    require_same_spaces(game, agent.game)
    job = {"eval": (args.episodes, agent.args.episodes_per_task, "lower --num-workers")}
    for notice in (*game.check(args.policy), *idle_worker_notes(ranks.size, "ranks", job)):
        say(f"note: {notice}")
    note_idle_flags([Needs("a game with a track", game.has_track, "fast_frames")])
    with progress_bar(total=args.episodes, unit="episode") as bar, scoring(game, ranks):
        ranks.on_progress = lambda share: bar.update(int(share * args.episodes) - bar.n)
        yield


@contextmanager
def scoring(game: GameSpec, ranks: RankPool) -> Iterator[None]:
    """If an episode depends on those before it, a new copy of the game plays them all, as in the user's own loop."""
    ranks.one_by_one = bool(game.facts and game.facts.scores_in_one_copy)
    if ranks.one_by_one:
        close_games()
    try:
        yield
    finally:
        ranks.one_by_one = False


def score_baseline(ranks: RankPool, agent: Any, policy: str, seeds: np.ndarray) -> Tensors:
    """Score a random or scripted policy, in the game of the agent that the ranks hold."""
    return ranks.map(baseline_returns, seeds, agent.args.episodes_per_task, policy=policy)


def baseline_returns(agent: Any, seeds: np.ndarray, policy: str) -> Tensors:
    """A baseline sees no frames, so any renderer gives it the same scores."""
    args = agent.args
    games, _ = reset_games(args.game, args.action_repeat, seeds, max_steps=args.step_limit)
    returns = [sum(baseline_rewards(args, policy, game, seed)) for game, seed in zip(games, seeds, strict=True)]
    return {"return": np.array(returns, float), "length": np.array([game.steps for game in games], float)}


def baseline_rewards(args: Any, policy: str, game: Game, seed: int) -> Iterator[float]:
    name = args.game.scripted if policy == "scripted" else policy
    return play_baseline(name, game, make_rng(seed, name))


def summarise(returns: np.ndarray) -> dict[str, Any]:
    """Refuses returns that are not finite."""
    score, error = mean_and_error(returns)
    return {"score": score, "score_sem": error, "score_std": float(returns.std()), "episodes": len(returns)}


def report(args: Any, agent: Any, results: Tensors) -> dict[str, Any]:
    """The JSON object that `eval` prints."""
    facts = agent.args.game.facts
    return {
        **summarise(results["return"]),
        **({"masked": True} if facts and facts.masked else {}),
        "length": float(results["length"].mean()),
        "env_id": agent.game.env_id,
        "policy": args.policy,
        "action_repeat": agent.args.action_repeat,
    }
