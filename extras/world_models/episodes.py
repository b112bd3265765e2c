"""Recorded episodes on disk, one file each, so that a data set is never in memory as a whole."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from common.checkpoint import Checkpoint, Tensors, load_checkpoint, save_checkpoint
from common.errors import UserError, flag, require
from common.run_folder import fixed_settings

Kind = Literal["frames", "latents"]
_METHOD = "world_models_episode"


@dataclass(frozen=True)
class EpisodeStore:
    """For an episode of T steps, both kinds of file hold action [T, A], reward [T] and terminated [T].

    A "frames" file adds frames [T + 1, 64, 64, 3]; a "latents" file adds mu and logvar [T + 1, Z]. Each names the
    `source` that it was made from, its own number and its run's `settings`; the first files of format 1 name only
    the source. An episode whose last step is not terminated was cut off.
    """

    folder: Path
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def path(self, kind: Kind, number: int) -> Path:
        return self.folder / kind / f"{number:07d}.safetensors"

    def missing(self, kind: Kind, numbers: Iterable[int]) -> list[int]:
        return sorted({int(number) for number in numbers if not self.path(kind, number).exists()})

    def numbers(self) -> set[int]:
        """The episodes that have a file of either kind."""
        names = (path.stem for path in self.folder.glob("*/*.safetensors"))
        return {int(name) for name in names if name.isdecimal()}

    def write(self, kind: Kind, number: int, source: str, tensors: Tensors) -> None:
        path = self.path(kind, number)
        path.parent.mkdir(parents=True, exist_ok=True)
        origin = {"source": source, "number": int(number), "run": dict(self.settings)}
        save_checkpoint(path, Checkpoint(_METHOD, origin, {}, tensors))

    def read(self, kind: Kind, number: int, source: str) -> Tensors:
        path = self.path(kind, number)
        advice = "delete it and add --resume, which makes it again"
        require(path.exists(), f"{path} is missing: give --run-dir a folder that all ranks share")
        try:
            episode = load_checkpoint(path, _METHOD)
        except UserError:
            raise UserError(f"the episode file {path} is damaged or of a newer format: {advice}") from None
        origin = episode.settings
        foreign = f"the episode file {path} belongs to another run"
        advice += f". All of {self.folder} may be deleted"
        require(origin["source"] == source, f"{foreign}: {advice}")
        for name, value in origin.get("run", {}).items():
            if self.settings.get(name, value) != value:
                raise UserError(f"{foreign}, with {flag(name)} {value}: {advice}")
        require(origin.get("number", number) == number, f"the episode file {path} holds another episode: {advice}")
        return episode.tensors

    def require_room(self, episodes: int, steps_each: int, bytes_per_step: int) -> None:
        """Refuse a data set that would fill the disk."""
        present = next(path for path in (self.folder.absolute(), *self.folder.absolute().parents) if path.exists())
        needed, free = episodes * (steps_each + 1) * bytes_per_step, shutil.disk_usage(present).free
        require(
            needed <= free,
            f"the {episodes:,} episodes still to be collected need about {needed / 2**30:,.1f} GiB, and {present} has "
            f"{free / 2**30:,.1f} GiB free: lower --collect-episodes or --collect-steps, or move --run-dir",
        )


class EpisodeFiles:
    """The files of the run with these `args`. Latents also name the VAE that encoded them, by its digest."""

    def __init__(self, folder: Path | str, args: Any) -> None:
        self.store = EpisodeStore(Path(folder), fixed_settings(args))
        self.source = f"{args.env_id} {args.seed} {args.action_repeat} {args.collect_policy}"

    def write_rollout(self, numbers: np.ndarray, first_frames: np.ndarray, transitions: Iterable[Any]) -> np.ndarray:
        """A file for each episode of the script's `rollout`. Gives their returns."""
        episodes = [defaultdict(list, frames=[frame]) for frame in first_frames]
        for transition in transitions:
            for row, index in enumerate(transition.live):
                episode = episodes[index]
                episode["frames"].append(transition.next_frames[row])
                episode["action"].append(transition.action[row])
                episode["reward"].append(transition.reward[row])
                episode["terminated"].append(transition.terminated[row])

        for number, episode in zip(numbers, episodes, strict=True):
            arrays = {name: np.array(values) for name, values in episode.items()}
            self.store.write("frames", number, self.source, arrays)
        return np.array([sum(episode["reward"]) for episode in episodes], float)

    def read_frames(self, number: int) -> Tensors:
        return self.store.read("frames", number, self.source)

    def write_latents(self, number: int, vae_digest: str, episode: Tensors) -> None:
        self.store.write("latents", number, f"{self.source} {vae_digest}", episode)

    def read_latents(self, number: int, vae_digest: str) -> Tensors:
        return self.store.read("latents", number, f"{self.source} {vae_digest}")
