"""The episodes of one run, as batches for V and M. A missing file is named, and made again when it is needed.

Shapes: T steps, B episodes, Z latent size, A action size.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import Tensors
from common.mpi_tools import RankPool
from common.run import not_exact
from extras.world_models.agent_parts import digest_of
from extras.world_models.episodes import EpisodeFiles, Kind
from extras.world_models.seeds import make_rng
from extras.world_models.stages import StagedRun, chunks, episodes_after, groups_per_epoch

_MINIBATCHES_SORTED_TOGETHER = 8


def device_of(module: nn.Module) -> torch.device:
    return next(itertools.chain(module.parameters(), module.buffers())).device


def to_images(frames: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """[B, 64, 64, 3] uint8 -> [B, 3, 64, 64] in [0, 1]. The channels stay last in memory, which is faster."""
    pixels = torch.from_numpy(frames).to(device)
    if pixels.ndim == 2:  # vector observations, or the bytes of several parts
        return pixels
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def to_frames(images: Tensor) -> np.ndarray:
    pixels = images.permute(0, 2, 3, 1) * 255
    return pixels.round().byte().cpu().numpy()


def reparameterise(mu: Tensor, logvar: Tensor) -> Tensor:
    """Sample z ~ N(mu, exp(logvar)) so that gradients reach both."""
    return mu + (logvar / 2).exp() * torch.randn_like(mu)


class Episodes(NamedTuple):
    """A batch of whole encoded episodes, padded to the longest."""

    mu: Tensor  # [T + 1, B, Z]
    logvar: Tensor  # [T + 1, B, Z]
    action: Tensor  # [T, B, A] taken on seeing z[t]
    reward: Tensor  # [T, B] for that action
    terminated: Tensor  # [T, B] 1 where it ended the game; a time limit does not count
    valid: Tensor  # [T, B] 0 on padding

    def latents(self, sample: bool) -> Tensor:  # [T + 1, B, Z]
        return reparameterise(self.mu, self.logvar) if sample else self.mu


def to_batch(episodes: Sequence[Tensors], device: torch.device) -> Episodes:
    def pad(arrays: Iterable[np.ndarray]) -> Tensor:  # B of [T_i, ...] -> [T, B, ...]
        tensors = [torch.from_numpy(array.astype(np.float32)) for array in arrays]
        return nn.utils.rnn.pad_sequence(tensors).to(device)

    stored = {name: pad(episode[name] for episode in episodes) for name in Episodes._fields if name != "valid"}
    return Episodes(**stored, valid=pad(np.ones_like(episode["reward"]) for episode in episodes))


def states_before(memory: Any, z: Tensor, batch: Episodes) -> Any:
    """M's state before each valid step of a batch, in the order of `z[:-1][batch.valid.bool()]`."""
    states = [memory.initial_state(z.shape[1])]
    for t in range(len(batch.action) - 1):
        states.append(memory.step(z[t], batch.action[t], states[-1]))
    stacked = type(states[0])(*map(torch.stack, zip(*states, strict=True)))  # [T, B, H] each
    return stacked.select(batch.valid.bool())


class Dataset:
    """Reads episodes by number. The first --held-out-episodes only validate.

    Frames that are missing are written by `collect(numbers, folder)`, and latents by mapping `encode` over the ranks.
    """

    def __init__(
        self,
        run: StagedRun,
        ranks: RankPool,
        agent: Any,
        collect: Callable[[Sequence[int], str], object],
        encode: Callable[..., Tensors],
    ) -> None:
        self.folder = str(run.directory.absolute() / "episodes")
        self.files = EpisodeFiles(self.folder, agent.args)
        self._run = run
        self._ranks = ranks
        self._agent = agent
        self._args = agent.args
        self._collect = collect
        self._encode = encode
        self._reported: set[tuple[Kind, bool]] = set()

    def frames(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        """All frames of these episodes, one after another."""
        self.ensure_frames(numbers)
        return np.concatenate([self.files.read_frames(number)["frames"] for number in numbers])

    def training_frames(self, iteration: int) -> np.ndarray:
        """Those of an iteration of V's training. Each epoch shuffles the episodes, and deals them into groups."""
        args = self._args
        groups = groups_per_epoch(args)
        epoch, group = divmod(iteration, groups)
        shuffled = make_rng(args.seed, "epoch", epoch).permutation(range(args.held_out_episodes, args.collect_episodes))
        return self.frames(np.array_split(shuffled, groups)[group])

    def latents(self, numbers: Sequence[int] | np.ndarray) -> list[Tensors]:
        """The encoded episodes: mu, logvar, action, reward and terminated."""
        if missing := self.files.store.missing("latents", numbers):
            self._report("latents", missing, exact=True)
            self.ensure_frames(missing)
            self._ranks.broadcast(self._agent)
            self._ranks.map(self._encode, missing, task_size=1, folder=self.folder)
        digest = digest_of(self._agent, "vision")
        return [self.files.read_latents(number, digest) for number in numbers]

    def batch(self, numbers: Sequence[int]) -> Episodes:
        return to_batch(self.latents(numbers), device_of(self._agent.memory))

    def minibatches(self, round_index: int, updates: range) -> Iterator[tuple[Episodes, float]]:
        """A minibatch for each update of M, and the number of steps in an average one, by which its loss is divided.

        The episodes of several minibatches are sampled at once and sorted by length, so that little is padding.
        """
        args = self._args
        rng = make_rng(args.seed, "batches", round_index, updates.start)
        num_episodes = episodes_after(args, round_index)
        for group in chunks(updates, _MINIBATCHES_SORTED_TOGETHER):
            episodes = self.latents(rng.integers(args.held_out_episodes, num_episodes, len(group) * args.memory_batch))
            episodes.sort(key=lambda episode: len(episode["reward"]))
            mean_steps = sum(len(episode["reward"]) for episode in episodes) / len(group)
            minibatches = chunks(episodes, args.memory_batch)
            for index in rng.permutation(len(group)):
                yield to_batch(minibatches[index], device_of(self._agent.memory)), mean_steps

    def ensure_frames(self, numbers: Iterable[int]) -> None:
        """The first round and the later ones have different players, so `collect` gets them apart."""
        missing = self.files.store.missing("frames", numbers)
        if first := [number for number in missing if number < self._args.collect_episodes]:
            self._report("frames", first, exact=self._args.collect_policy != "network")
            self._ranks.broadcast(self._agent)
            self._collect(first, self.folder)
        if later := missing[len(first) :]:
            self._report("frames", later, exact=False)
            self._ranks.broadcast(self._agent)
            self._collect(later, self.folder)

    def _report(self, kind: Kind, missing: Sequence[int], exact: bool) -> None:
        """Once for each kind of loss, since a deleted folder is found out file by file."""
        lost = [number for number in missing if number >= first_collected(self._args)]
        if not lost or (kind, exact) in self._reported:
            return
        self._reported.add((kind, exact))
        news = f"{self.files.store.path(kind, lost[0])} is missing. It and any others are made again"
        if exact:
            self._run.say(f"warning: {news}")
        else:
            not_exact(f"{news}, by the agent as it is now")


def first_collected(args: Any) -> int:
    """With a loaded M the first round collects nothing ahead, and its episodes are made only if they are read."""
    return args.collect_episodes if args.loads_memory else 0
