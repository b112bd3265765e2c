"""Trials in .npz files, as the replay buffer keeps them and `eval --record` writes them."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, require
from common.files import replacing
from envs.trial_rows import ACTION, REWARD, TERMINATED, TrialShape

MAX_FILE_BYTES = 2**30  # of a file of demonstrations, unpacked
_FORMAT = 1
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
        np.savez(file, format=_FORMAT, **arrays)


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
            require(file.get("format", 1) <= _FORMAT, "it has a newer format: upgrade PlainRL")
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
        "action_masks": (steps + count, shape.num_choices),
    }
    wanted |= zip(_picture_names(shape), ((steps + count, *each.shape) for each in shape.pictures), strict=True)
    names = [name for name in wanted if name in arrays]
    found, needed = tuple(arrays[name].shape for name in names), tuple(wanted[name] for name in names)
    require(found == needed, f"its {', '.join(names)} have the shapes {found}, not {needed}")


def _require_valid_actions(actions: np.ndarray, masks: np.ndarray | None, shape: TrialShape) -> None:
    """`masks` are those under which the actions were taken."""
    actions, numbers = np.hsplit(actions.reshape(-1, shape.action_size), [len(shape.action_counts)])
    is_scaled = (abs(numbers) <= shape.number_bounds).all()
    require(is_scaled, "its actions must be scaled so that -1 and 1 stand for their bounds")
    highest = np.subtract(shape.action_counts, 1)
    valid = (actions >= 0) & (actions <= highest) & (actions % 1 == 0)
    require(valid.all(), f"its actions must be 0 to {highest.squeeze()}")
    if masks is not None:
        by_entry = masks.reshape(-1, max(shape.action_counts))
        allowed = by_entry[np.arange(len(by_entry)), actions.astype(int).ravel()]
        require(allowed.all(), "it holds an action that its action_masks forbid")


def read_trials(path: Path, shape: TrialShape, limit: float = MAX_FILE_BYTES) -> list[np.ndarray]:
    """The trials of an .npz file, whose arrays docs/own_environment.md describes."""
    arrays = _read_arrays(path, shape, limit)
    lengths, arrays["terminated"] = arrays["lengths"].ravel(), arrays["terminated"].ravel()
    fit = (lengths >= 1) & (lengths <= shape.longest_trial) & (lengths % 1 == 0)
    require(fit.all(), f"its trials must have from 1 to {shape.longest_trial} steps")
    _require_shapes(arrays, shape, steps=int(lengths.sum()), count=len(lengths))

    ends = (lengths.astype(int) + 1).cumsum()
    masks = arrays.get("action_masks")
    _require_valid_actions(arrays["actions"], None if masks is None else np.delete(masks, ends - 1, 0), shape)
    rows = shape.first_rows(arrays["observations"], [arrays[name] for name in _picture_names(shape)], masks)
    stepped = np.delete(np.arange(len(rows)), ends - lengths.astype(int) - 1)
    shape.write_step(rows, stepped, arrays["rewards"], arrays["actions"])
    rows[ends - 1, TERMINATED] = arrays["terminated"] != 0
    return np.split(rows, ends)[:-1]
