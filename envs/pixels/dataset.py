"""The episodes of one World Models run, in its folder. A missing file is named, and made again when it is needed."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.checkpoint import Tensors
from common.run_folder import fixed_settings
from envs.pixels.episodes import EpisodeStore, Kind
from extras.world_models.memory_estimate import episode_steps, frame_bytes

__all__ = ["Dataset", "EpisodeFiles", "require_disk_space"]


class EpisodeFiles:
    """The files of the run with these `args`. Latents also name the VAE that encoded them, by its digest."""

    def __init__(self, folder: Path | str, args: Any) -> None:
        self.store = EpisodeStore(Path(folder), fixed_settings(args))
        self.source = f"{args.env_id} {args.seed} {args.action_repeat} {args.collect_policy}"

    def write_frames(self, number: int, episode: Tensors) -> None:
        self.store.write("frames", number, self.source, episode)

    def read_frames(self, number: int) -> Tensors:
        return self.store.read("frames", number, self.source)

    def write_latents(self, number: int, vae_digest: str, episode: Tensors) -> None:
        self.store.write("latents", number, f"{self.source} {vae_digest}", episode)

    def read_latents(self, number: int, vae_digest: str) -> Tensors:
        return self.store.read("latents", number, f"{self.source} {vae_digest}")


class Dataset:
    """Reads episodes by number. `collect` and `encode` write the frames and the latents of those that are missing."""

    def __init__(
        self,
        run: Any,
        args: Any,
        collect: Callable[[Sequence[int]], object],
        encode: Callable[[Sequence[int]], object],
        vae_digest: Callable[[], str],
    ) -> None:
        self.folder = str(run.directory.absolute() / "episodes")
        self.files = EpisodeFiles(self.folder, args)
        self._run = run
        self._args = args
        self._collect = collect
        self._encode = encode
        self._vae_digest = vae_digest
        self._reported: set[tuple[Kind, bool]] = set()

    def frames(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        """All frames of these episodes, one after another."""
        self.ensure_frames(numbers)
        return np.concatenate([self.files.read_frames(number)["frames"] for number in numbers])

    def latents(self, numbers: Sequence[int] | np.ndarray) -> list[Tensors]:
        """The encoded episodes: mu, logvar, action, reward and terminated."""
        if missing := self.files.store.missing("latents", numbers):
            self._report("latents", missing, exact=True)
            self._encode(missing)
        digest = self._vae_digest()
        return [self.files.read_latents(number, digest) for number in numbers]

    def ensure_frames(self, numbers: Iterable[int]) -> None:
        """The first round and the later ones have different players, so `collect` gets them apart."""
        missing = self.files.store.missing("frames", numbers)
        if first := [number for number in missing if number < self._args.collect_episodes]:
            self._report("frames", first, exact=self._args.collect_policy != "network")
            self._collect(first)
        if later := missing[len(first) :]:
            self._report("frames", later, exact=False)
            self._collect(later)

    def _report(self, kind: Kind, missing: Sequence[int], exact: bool) -> None:
        """Once for each kind of loss, since a deleted folder is found out file by file."""
        lost = [number for number in missing if number >= _first_collected(self._args)]
        if not lost or (kind, exact) in self._reported:
            return
        self._reported.add((kind, exact))
        news = f"{self.files.store.path(kind, lost[0])} is missing. It and any others are made again"
        if exact:
            self._run.say(f"warning: {news}")
        else:
            self._run.not_exact(f"{news}, by the agent as it is now")


def _first_collected(args: Any) -> int:
    """With a loaded M the first round collects nothing ahead, and its episodes are made only if they are read."""
    return args.collect_episodes if args.load_memory or getattr(args, "load_model", None) else 0


def require_disk_space(args: Any) -> None:
    """Refuse a run whose episodes would fill the disk."""
    later_rounds = math.ceil(args.generations / (args.round_generations or args.generations)) - 1
    planned = range(_first_collected(args), args.collect_episodes + later_rounds * args.round_episodes)
    store = EpisodeStore(Path(args.run_dir or "runs") / "episodes")
    present = sum(number in planned for number in store.numbers())
    store.require_room(len(planned) - present, episode_steps(args), frame_bytes(args) + 4 * args.latent_size)
