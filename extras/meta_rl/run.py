"""A training run's checks before it starts, and its bookkeeping, which includes the replay buffer's files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from torch.optim import AdamW

from common.errors import require
from common.flags import note_idle_flags
from common.run import OnIteration, Run
from common.torch_tools import free_memory
from common.torchrun import Ranks
from envs.meta.task import LAKE
from envs.trial_rows import TrialShape
from extras.meta_rl.memory_estimate import require_memory
from extras.meta_rl.replay import ReplayBuffer


def check_fit(args: Any, shape: TrialShape, ranks: Ranks) -> None:
    """Name the flags that this task has no use for, and refuse those that the processes or the memory cannot serve."""
    note_idle_flags(args.task.flag_needs())
    require(args.batch_size >= ranks.size, f"--batch-size must be at least the number of processes, {ranks.size}")
    require_memory(args, shape, free_memory(ranks.device))
    if args.env_id != LAKE and args.num_envs > 1:
        args.task.facts.require_copies("--num-envs 1")
    if shape.open_ended:
        args.task.facts.require_an_end()


def count_steps(optimizer: AdamW) -> int:
    """Its steps so far, also those before a resume."""
    return int(next(iter(optimizer.state.values()))["step"]) if optimizer.state else 0


def make_replay_buffer(args: Any, shape: TrialShape, ranks: Ranks) -> ReplayBuffer:
    return ReplayBuffer(
        folder=Path(args.run_dir or "runs"),  # which picks the disk; `ReplayRun` sets the folder once it has one
        shape=shape,
        capacity=args.buffer_size,
        on_disk=args.disk_buffer,
        demonstrations=args.demonstrations,
        say=ranks.say,
        writes=ranks.is_leader,
        scales_rewards=args.env_id != LAKE and not args.old_rules and args.reward_scale == type(args).reward_scale,
    )


class ReplayRun(Run):
    """A `Run` of epochs, scored by its evaluations, that keeps the replay buffer's files in its folder."""

    def __init__(self, args: Any, ranks: Ranks, replay_buffer: ReplayBuffer, on_iteration: OnIteration | None) -> None:
        super().__init__(
            args,
            iterations=args.epochs,
            steps_each=args.num_envs * (args.num_steps or replay_buffer.shape.max_steps),
            score_tag="eval/return",
            score_episodes=1,
            on_iteration=on_iteration,
            leader=ranks.is_leader,
            gather=ranks.gather,
            inputs=replay_buffer.demonstration_files,
            spaces=args.task.spaces().to_json(),
        )
        self._replay_buffer = replay_buffer
        self._description = args.task.describe(ranks.device)

    def __enter__(self) -> Self:
        super().__enter__()
        self._replay_buffer.folder = self.directory / "replay"
        self.say(self._description)
        return self

    def record(self, state: Any, metrics: Mapping[str, float], work: int | None = None) -> None:
        super().record(state, metrics, work)
        if "eval/return" in metrics:
            self.save()  # after each evaluation too, since these weights may be the best
        # Delete the files of evicted trials, unless --keep-every keeps older checkpoints that need them.
        if self.is_saved and self.args.keep_every == 0:
            self._replay_buffer.prune()
