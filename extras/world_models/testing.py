"""The final test of a run. Its returns are kept in test.json, so that a slow test can be resumed."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.files import write_json
from common.logs import mean_and_error
from common.messages import say
from common.mpi_tools import RankPool
from extras.world_models.agent_parts import digest_of
from extras.world_models.evaluation import score_baseline, scoring, summarise
from extras.world_models.seeds import episode_seeds
from extras.world_models.stages import StagedRun, chunks
from extras.world_models.video import record_video

_FORMAT = 1


def final_test(
    run: StagedRun, ranks: RankPool, agent: Any, episode_returns: Callable, rollout: Callable, dream: Callable
) -> None:
    """Score the agent and random play on unseen episodes, if a test is due. The functions are the script's."""
    args = run.args
    if not (args.test_episodes and args.stage in ("all", "test") and agent):
        return
    path = run.directory / "test.json"
    run.say(f"Testing the best controller, into {path}. If this is stopped, --resume continues it.")
    scores = Scores(path, digest_of(agent, "controller"))
    if scores.result.get("episodes") != args.test_episodes:
        seeds = episode_seeds(args.seed, "test", args.test_episodes)
        task_size = args.episodes_per_task
        kept = min(len(scores.returns), len(seeds)) // task_size * task_size  # whole tasks: the same batches
        if args.game.facts and args.game.facts.has_history:  # its episodes follow from the first
            kept = 0
        returns = scores.returns[:kept]
        run.begin_stage("test", len(seeds) - kept)
        ranks.on_progress = lambda _: run.tick(len(returns) - kept)

        ranks.broadcast(agent)
        weights = agent.controller.weights.numpy()[None]
        options = {"max_steps": args.step_limit, "reference": True}
        with scoring(args.game, ranks):
            for chunk in chunks(seeds[kept:], task_size * ranks.size):
                returns += ranks.map(episode_returns, chunk, task_size, weights, **options)["return"].tolist()
                scores.save(returns)
        with scoring(args.game, ranks):
            random_returns = score_baseline(ranks, agent, "random", seeds)["return"]
        if not args.game.num_values:  # it has frames; a game with vector observations may be unable to render here
            record_video(run.directory / "test.gif", agent, int(seeds[0]), rollout, dream, "trained", reference=True)
        scores.save(returns, summarise(np.array(returns)) | {"random_score": float(random_returns.mean())})

    run.test = scores.result
    run.say("Test score {score:.4g} +- {score_sem:.2g}; random {random_score:.4g}".format(**run.test))


class Scores:
    """A file of another policy or format, or a damaged one, counts as empty: its episodes can be played again."""

    def __init__(self, path: Path, policy: str) -> None:
        self._path = path
        self._header = {"format": _FORMAT, "policy": policy}
        self.returns: list[float] = []
        self.result: dict[str, Any] = {}  # empty until the test is over
        try:
            self._load()
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError):
            say(f"warning: {path} is damaged, so its episodes are played again")

    def save(self, returns: Sequence[float], result: Mapping[str, Any] | None = None) -> None:
        if returns:
            mean_and_error(np.array(returns))  # JSON has no NaN
        self.returns = list(map(float, returns))
        self.result = dict(result or {})
        content = {"result": self.result, "returns": self.returns}
        write_json(self._path, {**self._header, **content, _checksum_key(self.result): _checksum(**content)})

    def _load(self) -> None:
        saved = json.loads(self._path.read_bytes())
        returns = list(map(float, saved["returns"]))
        result = dict(saved["result"])
        checksum = _checksum(result, returns)
        if saved.get(_checksum_key(result), checksum) != checksum:  # the first files of this format have none
            raise ValueError("the checksum does not match")
        if all(saved[name] == value for name, value in self._header.items()):
            self.returns = returns
            self.result = result
        else:
            say(f"{self._path} is not of this controller, so the test starts again")


def _checksum_key(result: Mapping[str, Any]) -> str:
    """Two keys, so that emptying the result of a finished test by hand reopens it."""
    return "sha256" if result else "sha256_so_far"


def _checksum(result: object, returns: object) -> str:
    return hashlib.sha256(json.dumps([result, returns], sort_keys=True).encode()).hexdigest()
