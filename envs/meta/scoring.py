"""How any policy is scored on a task: in `eval`, and during training."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from common.errors import require
from common.files import check_output_path, save_gif
from common.flags import EvalFlags, JsonObject, Range, Seed
from common.logs import mean_and_error
from envs import gym_worlds
from envs.lake import baselines, drawing
from envs.lake.lakes import Lakes, successes
from envs.meta.task import LAKE, Task
from envs.trial_files import write_trials
from envs.trial_rows import MAX_TRIAL_STEPS, TrialShape
from envs.trials import Trials, attempt_returns, trial_return

Policy = Callable[[Trials, np.random.Generator], Callable[[Trials], np.ndarray]]
"""Given trials that have just begun, it returns the function that chooses their actions."""

_STEPS_AT_ONCE, _NUMBERS_AT_ONCE = 2**16, 2**28  # trials are played in groups, which bounds their memory
_TEST, _VALIDATION = 3, 4  # streams of seeds; training has its own
_ATTEMPTS_LOGGED = 20


@dataclass(frozen=True, kw_only=True)
class EvalSettings(EvalFlags):
    """The flags of `eval` that do not concern the checkpoint."""

    policy: Literal["trained", "random", "scripted", "two-route", "explorer", "oracle"] = "trained"
    """policy to run: scripted calls the environment's scripted_action(). On the lake it is explorer, which avoids
    known holes, while two-route alternates the two edges and oracle sees the map"""
    episodes: Annotated[int, Range(1, 10**6)] = 2000
    """number of trials to play"""
    seed: Seed = 0
    """seed of the trials, which are the same for every policy"""

    # Output
    video: Path | None = None
    """record the first trial into this GIF"""
    plot: Path | None = None
    """plot the return by attempt (on the lake, success), beside the baselines' on the same trials, into this PNG"""
    record: Path | None = None
    """write the trials to this .npz file, for --demonstrations"""

    # The trials
    env_id: str | None = None
    """play this environment instead of the checkpoint's"""
    env_kwargs: JsonObject = None
    """keyword arguments of the environment, as JSON; without another --env-id they add to the checkpoint's"""
    k_episodes: int | None = None
    """number of attempts in a trial; by default the checkpoint's"""
    max_episode_steps: int | None = None
    """time limit of an attempt; by default the checkpoint's"""
    max_trial_steps: Annotated[int | None, Range(1, MAX_TRIAL_STEPS)] = None
    """time limit of a whole trial in a Gymnasium environment; by default the checkpoint's"""
    hide_k_progress: bool | None = None
    """leave the attempt's number out of the observation; by default as the checkpoint did"""

    # The lake
    lake_size: int | None = None
    """number of cells along a side of the lake; by default the checkpoint's"""
    hard_mode: bool | None = None
    """play with swapped actions, cracking ice and a noisy position; by default as the checkpoint did"""
    recover_mode: bool | None = None
    """let a hole cost a reward of 0.1 instead of ending the attempt; by default as the checkpoint did"""
    slip_chance: float | None = None
    """probability that the agent stays in place instead of moving; by default the checkpoint's"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.video:
            check_output_path(self.video, "--video", ".gif", args=self)
        if self.plot:
            check_output_path(self.plot, "--plot", ".png", args=self)
        if self.record:
            check_output_path(self.record, "--record", ".npz", args=self)


def baseline(name: str) -> Policy:
    def begin(_: Trials, rng: np.random.Generator) -> Callable[[Trials], np.ndarray]:
        def act(trials: Trials) -> np.ndarray:
            if name == "random":
                return _random_actions(trials, rng)
            if isinstance(trials.worlds, gym_worlds.GymWorlds):
                return trials.worlds.scripted_actions(len(trials.time))
            assert isinstance(trials.worlds, Lakes)
            return baselines.scripted_actions("explorer" if name == "scripted" else name, trials.worlds)

        return act

    return begin


def _random_actions(trials: Trials, rng: np.random.Generator) -> np.ndarray:
    shape = trials.shape
    size = len(trials.time), shape.action_size
    mask = shape.action_mask(trials.rows_at(trials.time))
    if isinstance(trials.worlds, gym_worlds.GymWorlds) and (shape.unbounded or 0 < shape.num_numbers < size[1]):
        actions = trials.worlds.facts.actions
        masks = [None] * size[0] if mask is None else mask.reshape(-1, *actions.exists.shape)
        return np.array([actions.sample(rng, each) for each in masks])
    if shape.has_mask:
        allowed = mask.reshape(*size, -1)
        return (allowed + rng.random(allowed.shape)).argmax(-1)
    if not shape.action_counts:
        return rng.uniform(-1, 1, size)
    return rng.integers(max(shape.action_counts), size=size[0] if shape.is_single_choice else size)


def _baseline_names(task: Task) -> tuple[str, ...]:
    """Those that are shown beside a policy."""
    if task.env_id == LAKE:
        return baselines.NAMES
    return ("random", "scripted") if task.facts.has_script else ("random",)


def _seeds(count: int, seed: int, stream: int) -> np.ndarray:
    return np.random.default_rng([seed, stream]).integers(2**63, size=count)


class _Played(NamedTuple):
    trial: np.ndarray
    last_info: dict[str, float]


def _play(task: Task, policy: Policy, count: int, seed: int, stream: int, pictures: bool) -> Iterator[_Played]:
    shape, seeds, rng = task.shape(), _seeds(count, seed, stream), np.random.default_rng([seed, stream, 1])
    numbers_each = (shape.longest_trial + 1) * shape.row_size
    size = max(min(_STEPS_AT_ONCE // shape.max_steps, _NUMBERS_AT_ONCE // numbers_each, 512, count), 1)
    if size > 1 and task.env_id != LAKE and task.facts.scores_in_one_copy:
        size = 1
    with closing(task.make_envs(size)) as envs:
        for start in range(0, count, size):
            trials = Trials(envs, seeds[start : start + size])
            for index, trial in enumerate(trials.play_to_end(policy(trials, rng))):
                if shape.pictures and not pictures:
                    trial = np.delete(trial, shape.picture_columns, axis=1)
                yield _Played(trial, {} if isinstance(envs, Lakes) else envs.adapters[index].info_numbers())


def play(task: Task, policy: Policy, count: int, seed: int, stream: int = _TEST) -> list[np.ndarray]:
    """So many whole trials. A policy's own draws do not change which."""
    return [each.trial for each in _play(task, policy, count, seed, stream, pictures=True)]


def last_infos(task: Task, policy: Policy, count: int, seed: int) -> list[dict[str, float]]:
    """The numbers in the last info of each of those trials."""
    return [each.last_info for each in _play(task, policy, count, seed, _TEST, pictures=False)]


def _by_attempt(name: str, values: list[np.ndarray]) -> dict[str, list[float]]:
    """Each attempt's mean and standard error, over the trials that began it."""
    columns = (np.array([value for value in column if value is not None]) for column in zip_longest(*values))
    means, errors = zip(*map(mean_and_error, columns), strict=True)
    return {f"{name}_by_attempt": list(means), f"{name}_by_attempt_sem": list(errors)}


def summarise(task: Task, trials: list[np.ndarray]) -> dict[str, Any]:
    shape = task.shape()
    returns = np.array([trial_return(trial) for trial in trials])
    result: dict[str, Any] = dict(zip(("score", "score_sem"), mean_and_error(returns), strict=True))
    result |= {"episodes": len(trials), "mean_steps": float(np.mean([len(trial) - 1 for trial in trials]))}
    result |= _by_attempt("return", [attempt_returns(trial, shape) for trial in trials])
    if task.env_id == LAKE:
        result |= _by_attempt("success", [successes(trial) for trial in trials])
    return result


def _summary(task: Task, played: list[_Played]) -> dict[str, Any]:
    trials, infos = zip(*played, strict=True)
    result = summarise(task, list(trials))
    for name in dict.fromkeys(name for info in infos for name in info):
        result[f"info/{name}"] = float(np.mean([info[name] for info in infos if name in info]))
    return result


def _score(task: Task, policy: Policy, count: int, seed: int, stream: int) -> dict[str, Any]:
    return _summary(task, list(_play(task, policy, count, seed, stream, pictures=False)))


@cache
def _baseline_scores(task: Task, count: int, seed: int, stream: int) -> dict[str, dict[str, Any]]:
    return {name: _score(task, baseline(name), count, seed, stream) for name in _baseline_names(task)}


def progress_metrics(task: Task, policy: Policy, count: int, seed: int) -> dict[str, float]:
    """A policy in training beside the baselines, on fixed trials that differ from those of `eval`."""
    result = _score(task, policy, count, seed, _VALIDATION)
    metrics = {
        "eval/return": result["score"],
        "eval/return_sem": result["score_sem"],
        "eval/steps": result["mean_steps"],
    }
    metrics |= {name: value for name, value in result.items() if name.startswith("info/")}
    if task.env_id == LAKE:
        columns = {"success": result["success_by_attempt"], "success_sem": result["success_by_attempt_sem"]}
    else:
        columns = {"return": result["return_by_attempt"][:_ATTEMPTS_LOGGED]}
    for tag, values in columns.items():
        metrics |= {f"{tag}/attempt_{k + 1}": value for k, value in enumerate(values)}
    others = _baseline_scores(task, count, seed, _VALIDATION)
    return metrics | {f"baselines/{name}": other["score"] for name, other in others.items()}


def evaluate_policy(args: EvalSettings, task: Task, trained: Policy) -> dict[str, Any]:
    """Do what the flags ask with the policy that was `trained` on this task, and return what `eval` prints."""
    trained_on, task = task, task.changed_by(args)
    _require_policy(args.policy, trained_on, task)
    if args.video and task.env_id != LAKE:
        require(task.facts.renders, f"{task.env_id} renders no RGB frames: drop --video")
    task.require_room(args.episodes, "episodes", pictures=args.record is not None)

    if args.policy == "random" and task.shape().open_ended:
        task.facts.require_an_end()  # sooner than a whole batch would find it
    policy = trained if args.policy == "trained" else baseline(args.policy)
    played = list(_play(task, policy, args.episodes, args.seed, _TEST, pictures=args.record is not None))
    result = {"policy": args.policy, **_summary(task, played)}
    if task.spaces().masked:
        result["masked"] = True
    if args.record:
        write_trials(args.record, [each.trial for each in played], task.shape())
    if args.plot:
        results = {args.policy: result} | _baseline_scores(task, args.episodes, args.seed, _TEST)
        drawing.plot_success(args.plot, results, "success" if task.env_id == LAKE else "return")
    if args.video:
        _record_video(args.video, task, _seeds(1, args.seed, _TEST), played[0].trial)
    return result


def _require_policy(name: str, trained_on: Task, task: Task) -> None:
    if name in baselines.NAMES:
        require(task.env_id == LAKE, f"--policy {name} needs the lake, and this is {task.env_id}")
    elif name == "scripted" and task.env_id != LAKE:
        has_script = name in _baseline_names(task)
        require(has_script, f"--policy scripted needs a method scripted_action(), which {task.env_id} lacks")
    elif name == "trained" and task != trained_on:
        # A network that was trained on single episodes skips the marks of attempts.
        has_lake = LAKE in (trained_on.env_id, task.env_id)
        now = task.shape() if has_lake else trained_on.gym_rules.shape_for(task.spaces())
        require(
            _inputs_and_outputs(trained_on.shape()) == _inputs_and_outputs(now),
            f"the policy was trained on other spaces than those of this {task.env_id}: "
            "drop --env-id or --env-kwargs, or use another --checkpoint",
        )


def _inputs_and_outputs(shape: TrialShape) -> tuple[Any, ...]:
    return shape.observation_size, shape.num_actions, shape.action_counts, shape.pictures, shape.has_mask


def _record_video(path: Path, task: Task, seeds: np.ndarray, trial: np.ndarray) -> None:
    actions = task.shape().actions(trial[1:])
    envs = task.make_envs(1)
    if isinstance(envs, Lakes):
        save_gif(path, drawing.video_frames(task.rules, seeds, actions.astype(np.int64)), frames_per_second=5)
    else:
        save_gif(path, envs.video_frames(seeds, actions), frames_per_second=25)
