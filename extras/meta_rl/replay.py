"""A replay buffer of whole trials, in memory or on disk, and the files that keep them.

A trial of L steps is a float32 array of L + 1 rows, which common/trial_rows.py describes.
"""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import machine, messages
from common.checkpoint import FORMAT_VERSION, Tensors
from common.errors import UserError, require
from common.files import replacing
from envs.meta.trial_rows import ACTION, MAX_TRIAL_STEPS, OBSERVATION, REWARD, TERMINATED, TrialShape

__all__ = [
    "ACTION",
    "MAX_FILE_BYTES",
    "MAX_TRIAL_STEPS",
    "OBSERVATION",
    "REWARD",
    "TERMINATED",
    "ReplayBuffer",
    "TrialShape",
    "read_trials",
    "write_trials",
]

MAX_FILE_BYTES = 2**30  # of a file of demonstrations, unpacked
_OUR_NAMES = 9 * "[0-9]" + ".npz"
_ARRAYS = ("observations", "actions", "rewards", "lengths", "terminated")


def write_trials(path: Path, trials: Sequence[np.ndarray], shape: TrialShape) -> None:
    rows = np.concatenate([np.empty((0, shape.row_size), np.float32), *trials])
    stepped = rows[:, ACTION] >= 0
    arrays: dict[str, Any] = {
        "observations": shape.numbers(rows),
        "actions": shape.actions(rows)[stepped],
        "rewards": rows[stepped, REWARD],
        "lengths": np.array([len(trial) - 1 for trial in trials], int),
        "terminated": np.array([trial[-1, TERMINATED] for trial in trials], bool),
    }
    arrays |= zip(_picture_names(shape), shape.pictures_in(rows), strict=True)
    if shape.has_mask:
        arrays["action_masks"] = shape.action_mask(rows)
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, format=FORMAT_VERSION, **arrays)


def _picture_names(shape: TrialShape) -> list[str]:
    return [f"pictures_{index}" for index in range(len(shape.pictures))]


def _read_arrays(path: Path, shape: TrialShape, limit: float) -> dict[str, np.ndarray]:
    require(path.is_file(), "it is missing, or not a file")
    dtypes: dict[str, Any] = dict.fromkeys(_ARRAYS, np.float32) | {"lengths": float}
    dtypes |= zip(_picture_names(shape), (picture.dtype for picture in shape.pictures), strict=True)
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        require(unpacked <= limit, "it is larger than the limit of 1 GiB: split it")
        with np.load(path, allow_pickle=False) as file:
            require(file.get("format", 1) <= FORMAT_VERSION, "it has a newer format: upgrade PlainRL")
            require(set(dtypes) <= set(file), f"it needs the arrays {', '.join(dtypes)}")
            if shape.has_mask and "action_masks" in file:
                dtypes["action_masks"] = np.float32
            return {name: _converted(name, file[name], dtype) for name, dtype in dtypes.items()}
    except UserError:
        raise
    except Exception as error:  # zipfile, zlib and numpy's header parser each have errors of their own
        raise UserError(f"it is damaged, or not an .npz file of numbers ({error})") from None


def _converted(name: str, array: np.ndarray, dtype: Any) -> np.ndarray:
    if dtype == "uint8":
        require(array.dtype == np.uint8, f"its {name} are {array.dtype}, not uint8 as in the environment")
    array = array.astype(dtype, casting="same_kind", copy=False)
    require(np.isfinite(array).all(), "it holds numbers that are not finite")
    return array


def _require_shapes(arrays: Mapping[str, np.ndarray], shape: TrialShape, steps: int, count: int) -> None:
    wanted: dict[str, tuple[int, ...]] = {
        "observations": (steps + count, shape.observation_size),
        "actions": (steps,) if shape.is_single_choice else (steps, shape.action_size),
        "rewards": (steps,),
        "terminated": (count,),
        "action_masks": (steps + count, shape.num_actions),
    }
    wanted |= zip(_picture_names(shape), ((steps + count, *each.shape) for each in shape.pictures), strict=True)
    names = [name for name in wanted if name in arrays]
    found, needed = tuple(arrays[name].shape for name in names), tuple(wanted[name] for name in names)
    require(found == needed, f"its {', '.join(names)} have the shapes {found}, not {needed}")


def _require_valid_actions(actions: np.ndarray, masks: np.ndarray | None, shape: TrialShape) -> None:
    """`masks` are those under which the actions were taken."""
    if not shape.action_counts:
        require((abs(actions) <= 1).all(), "its actions must be scaled so that -1 and 1 stand for their bounds")
        return
    highest = np.subtract(shape.action_counts, 1)
    valid = (actions >= 0) & (actions <= highest) & (actions % 1 == 0)
    require(valid.all(), f"its actions must be 0 to {highest.squeeze()}")
    if masks is not None:
        by_entry = masks.reshape(-1, max(shape.action_counts))
        allowed = by_entry[np.arange(len(by_entry)), actions.astype(int).ravel()]
        require(allowed.all(), "it holds an action that its action_masks forbid")


def read_trials(path: Path, shape: TrialShape, limit: float = MAX_FILE_BYTES) -> list[np.ndarray]:
    """The trials of an .npz file, whose arrays docs/meta_rl.md describes."""
    arrays = _read_arrays(path, shape, limit)
    lengths, arrays["terminated"] = arrays["lengths"].ravel(), arrays["terminated"].ravel()
    fit = (lengths >= 1) & (lengths <= shape.max_steps) & (lengths % 1 == 0)
    require(fit.all(), f"its trials must have from 1 to {shape.max_steps} steps")
    _require_shapes(arrays, shape, steps=int(lengths.sum()), count=len(lengths))

    ends = (lengths.astype(int) + 1).cumsum()
    masks = arrays.get("action_masks")
    _require_valid_actions(arrays["actions"], None if masks is None else np.delete(masks, ends - 1, 0), shape)
    rows = shape.first_rows(arrays["observations"], [arrays[name] for name in _picture_names(shape)], masks)
    stepped = np.delete(np.arange(len(rows)), ends - lengths.astype(int) - 1)
    shape.write_step(rows, stepped, arrays["rewards"], arrays["actions"])
    rows[ends - 1, TERMINATED] = arrays["terminated"] != 0
    return np.split(rows, ends)[:-1]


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
    ) -> None:
        self.folder = folder
        self.shape = shape
        self._capacity = capacity
        self._say = say
        self._writes = writes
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

    def rows_at(self, trials: np.ndarray, time: np.ndarray) -> np.ndarray:
        """For each i, row `time[i]` of the trial with the number `trials[i]`."""
        return self._rows[self._slots(trials), time]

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
        return {
            "epochs": np.array([epochs.start, epochs.stop]),
            "sizes": np.array([self.num_demonstrations, len(self)]),
            "checksums": np.array([self._checksums.get(epoch, 0) for epoch in epochs], np.int64),
        }

    def restore(self, saved: Tensors, not_exact: Callable[[str], None]) -> None:
        """Undo `save`, and tell `not_exact` what is no longer as it was. A checkpoint need not have checksums."""
        epochs = range(*saved["epochs"])
        checksums = dict(zip(epochs, saved.get("checksums", ()), strict=False))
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
        self._rows[slot, : len(trial)] = trial
        self._steps[slot] = len(trial) - 1
        self._epochs[slot] = epoch

    def _hold(self, epoch: int, trials: Sequence[np.ndarray]) -> None:
        for trial in trials:
            self._put(self.num_demonstrations + self._added % self._capacity, trial, epoch)
            self._added += 1
        self._checksums[epoch] = _checksum(trials)
        self._next_epoch = epoch + 1
