"""A replay buffer of whole trials, in memory or on disk, and the files that keep them.

A trial of L steps is a float32 array of L + 1 rows, which envs/trial_rows.py describes.
"""

import math
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from common import machine, messages
from common.checkpoint import Tensors
from common.errors import UserError, require
from common.run import not_exact
from envs.trial_files import MAX_FILE_BYTES, read_trials, write_trials
from envs.trial_rows import REWARD, TrialShape
from extras.meta_rl.steps import Steps

_OUR_NAMES = 9 * "[0-9]" + ".npz"
_USUAL_REWARDS = 0.1, 20  # the critics learn well if the largest lies between these


def _checksum(trials: Iterable[np.ndarray]) -> int:
    checksum = 0
    for trial in trials:
        checksum = zlib.crc32(trial.tobytes(), checksum)
    return checksum


class ReplayBuffer:
    """The latest `capacity` trials, and demonstrations that are never dropped.

    Trials are numbered from 0 to `len(buffer) - 1`: the demonstrations, then the others from oldest to newest.
    Each epoch's trials go to a file of their own in `folder`, once; a checkpoint only notes which files it needs.
    Training reads from one array with a slot for each trial. With `on_disk` that array is a mapped scratch file.
    """

    def __init__(
        self,
        folder: Path,
        shape: TrialShape,
        capacity: int,
        *,
        on_disk: bool = False,
        demonstrations: Path | None = None,
        say: Callable[[str], None] = messages.say,
        writes: bool = True,
        scales_rewards: bool = False,
    ) -> None:
        self.folder = folder
        self.shape = shape
        self._capacity = capacity
        self._say = say
        self._writes = writes
        self._on_disk = on_disk
        self._scales_rewards = scales_rewards
        self._largest_reward = 0.0
        self._added = 0
        self._next_epoch = 0
        self._checksums: dict[int, int] = {}  # of the trials that each epoch added

        require(not demonstrations or demonstrations.is_dir(), f"--demonstrations {demonstrations} is no folder")
        files = sorted(demonstrations.iterdir()) if demonstrations else []
        counts = {path: len(self._read_or_skip(path, MAX_FILE_BYTES)) for path in files}
        self.demonstration_files = [path for path in files if counts[path]]
        self.num_demonstrations = sum(counts.values())
        if demonstrations:
            require(self.num_demonstrations, f"--demonstrations {demonstrations} holds no usable .npz file")

        num_slots = self.num_demonstrations + capacity
        self._rows = self._allocate((num_slots, *shape.rows), on_disk)
        self._steps = np.zeros(num_slots, int)
        self._epochs = np.zeros(num_slots, int)
        demonstrated = (trial for path in self.demonstration_files for trial in read_trials(path, shape))
        for slot, trial in enumerate(demonstrated):
            self._put(slot, trial)

    def __len__(self) -> int:
        return self.num_demonstrations + min(self._added, self._capacity)

    @property
    def first_epoch(self) -> int:
        """That of the oldest trial held."""
        return int(self._epochs[self.num_demonstrations : len(self)].min()) if self._added else 0

    def num_steps(self, trials: np.ndarray) -> np.ndarray:
        """The lengths of the trials with these numbers."""
        return self._steps[self._slots(trials)]

    def steps_at(self, trials: np.ndarray, time: np.ndarray) -> Steps:
        """For each i, step `time[i]` of the trial with the number `trials[i]`."""
        slots = self._slots(trials)
        steps = Steps.of_rows(self.shape, self._rows[slots, time], self._rows[slots, np.maximum(time - 1, 0)], time)
        low, high = _USUAL_REWARDS
        if self._scales_rewards and not low <= self._largest_reward <= high:
            steps.reward_unit = self._largest_reward or 1.0
        return steps

    def add(self, epoch: int, trials: Sequence[np.ndarray]) -> None:
        if self._writes:
            self.folder.mkdir(exist_ok=True)
            write_trials(self._path(epoch), trials, self.shape)
        self._hold(epoch, trials)

    def prune(self) -> None:
        """Delete the files of dropped trials. Call it right after a checkpoint, since an older one needs them."""
        first = self._path(self.first_epoch)
        for path in self.folder.glob(_OUR_NAMES) if self._writes else ():
            if path < first:
                path.unlink()

    def save(self) -> Tensors:
        """Which files the buffer is made of, and how to recognise them."""
        epochs = range(self.first_epoch, self._next_epoch)
        return ({"largest_reward": np.array(self._largest_reward)} if self._scales_rewards else {}) | {
            "epochs": np.array([epochs.start, epochs.stop]),
            "sizes": np.array([self.num_demonstrations, len(self)]),
            "checksums": np.array([self._checksums.get(epoch, 0) for epoch in epochs], np.int64),
        }

    def restore(self, saved: Tensors) -> None:
        """Undo `save`, and tell the user what is no longer as it was. The checksums may be empty."""
        epochs = range(*saved["epochs"])
        checksums = dict(zip(epochs, saved["checksums"], strict=False))
        self._largest_reward = float(saved.get("largest_reward", 0))
        self.load(epochs, checksums)

        lost = [str(self._path(epoch)) for epoch in checksums if checksums[epoch] != self._checksums[epoch]]
        num_demonstrations, size = saved["sizes"]
        if lost:
            more = f" and of {len(lost) - 3} more files" if len(lost) > 3 else ""
            not_exact(f"the replay buffer has lost the trials of {', '.join(lost[:3])}{more}")
        elif size - num_demonstrations != len(self) - self.num_demonstrations:
            not_exact(f"the trials in {self.folder} have changed")
        if num_demonstrations != self.num_demonstrations:
            not_exact(f"--demonstrations gives {self.num_demonstrations} trials, and the run had {num_demonstrations}")

    def load(self, epochs: range, checksums: Mapping[int, int] | None = None) -> None:
        """Take back the trials that these epochs added. A file that is unusable, or fails its checksum, is skipped."""
        has_folder = self.folder.is_dir()
        if epochs and not has_folder:
            self._say(f"Skipping {self.folder}: it is missing, or not a folder")
        for epoch in epochs:
            path = self._path(epoch)
            trials = self._read_or_skip(path, math.inf) if has_folder else []
            if trials and checksums and checksums[epoch] != _checksum(trials):
                self._say(f"Skipping {path}: it holds other trials than this run put there")
                trials = []
            self._hold(epoch, trials)
        for path in self.folder.glob("*"):
            if not path.match(f"*{_OUR_NAMES}"):  # the scratch file of a killed write is replaced in its turn
                self._say(f"Skipping {path}: this run did not write it")

    def _read_or_skip(self, path: Path, limit: float) -> list[np.ndarray]:
        try:
            return read_trials(path, self.shape, limit)
        except UserError as error:
            self._say(f"Skipping {path}: {error}")
            return []

    def _allocate(self, shape: tuple[int, int, int], on_disk: bool) -> np.ndarray:
        needed = 4 * shape[0] * shape[1] * shape[2]
        if not on_disk:
            machine.require_memory(
                needed, machine.free_memory() / machine.local_processes(), "--buffer-size, or add --disk-buffer"
            )
            return np.zeros(shape, np.float32)
        disk = next(folder for folder in (self.folder, *self.folder.absolute().parents) if folder.is_dir())
        fits = needed <= shutil.disk_usage(disk).free
        require(fits, f"--disk-buffer needs {needed / 2**30:,.1f} GiB in {disk}: make room, or lower --buffer-size")
        with tempfile.TemporaryFile(dir=disk) as file:
            return np.asarray(np.memmap(file, np.float32, "w+", shape=shape))

    def _path(self, epoch: int) -> Path:
        return self.folder / f"{epoch:09}.npz"

    def _slots(self, trials: np.ndarray) -> np.ndarray:
        """The slots after the demonstrations' are a circular buffer."""
        num_dropped = max(self._added - self._capacity, 0)
        in_circle = (num_dropped + trials - self.num_demonstrations) % self._capacity
        return np.where(trials < self.num_demonstrations, trials, self.num_demonstrations + in_circle)

    def _put(self, slot: int, trial: np.ndarray, epoch: int = 0) -> None:
        if len(trial) > self._rows.shape[1]:  # one without a time limit
            earlier = self._rows
            self._rows = self._allocate((len(earlier), len(trial) * 5 // 4, trial.shape[1]), self._on_disk)
            for each in np.flatnonzero(self._steps):
                self._rows[each, : self._steps[each] + 1] = earlier[each, : self._steps[each] + 1]
        if self._scales_rewards:
            self._largest_reward = max(self._largest_reward, float(abs(trial[:, REWARD]).max()))
        self._rows[slot, : len(trial)] = trial
        self._steps[slot] = len(trial) - 1
        self._epochs[slot] = epoch

    def _hold(self, epoch: int, trials: Sequence[np.ndarray]) -> None:
        for trial in trials:
            self._put(self.num_demonstrations + self._added % self._capacity, trial, epoch)
            self._added += 1
        self._checksums[epoch] = _checksum(trials)
        self._next_epoch = epoch + 1
