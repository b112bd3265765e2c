"""Where boxes come from: the paper's two domains, cargo of realistic sizes, and fixed data sets."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import machine
from common.errors import UserError, require
from envs.packing.geometry import ANY_WAY, STANDING_ON, UPRIGHT

MAX_BOXES = 100_000  # in one order, or in one episode
WEIGHTLESS = 1e-6  # the least density, so that every stack has a centre of mass
_MODULES = ((600, 400), (400, 300), (600, 200), (400, 200), (300, 200))  # cartons often just fit a part of a pallet
_MAX_DATA_SET_BYTES = 2**30
_BYTES_TO_READ_A_BOX = 200  # of a data set, in the copies that scaling and checking it make


class Stream(NamedTuple):
    """One bin, and T boxes in the order in which they arrive."""

    bin_size: np.ndarray  # [3]
    sizes: np.ndarray  # [T, 3]
    density: np.ndarray  # [T] in (0, 1]
    turns: np.ndarray  # [T] the allowed orientations
    min_side: int  # the shortest side that the source can give
    types: np.ndarray  # [K, 3] the sizes that it can give, if they are few

    def take(self, rows: np.ndarray) -> "Stream":
        return self._replace(sizes=self.sizes[rows], density=self.density[rows], turns=self.turns[rows])


Source = Callable[[np.random.Generator], Stream]


def setting_turns(setting: int) -> int:
    return ANY_WAY if setting == 2 else UPRIGHT


def _stream(setting: int, bin_size: np.ndarray, sizes: np.ndarray, density: np.ndarray, *source: object) -> Stream:
    density = np.maximum(density, WEIGHTLESS) if setting == 3 else np.ones(len(sizes))
    return Stream(bin_size, sizes, density, np.full(len(sizes), setting_turns(setting)), *source)  # type: ignore[arg-type]


def _enough(bin_size: np.ndarray, mean_volume: float) -> int:
    """Boxes for twice the bin's volume, and some more."""
    count = bin_size.prod(dtype=float) / mean_volume
    require(count <= MAX_BOXES / 2, f"the bin would hold about {count:,.0f} boxes, and {MAX_BOXES // 2:,} is the limit")
    return int(2 * count) + 24


def uniform_boxes(setting: int, bin_size: np.ndarray, low: int, high: int, levels: int = 0) -> Source:
    """Sides uniform on low..high. With `levels`, heights take only so many evenly spaced values, so that tops align."""
    count, sides = _enough(bin_size, ((low + high) / 2) ** 3), np.arange(low, high + 1 if high - low < 10 else low)
    types = np.stack(np.meshgrid(sides, sides, sides), axis=-1).reshape(-1, 3)
    heights = np.linspace(low, high, levels).round().astype(np.int64)

    def draw(rng: np.random.Generator) -> Stream:
        sizes = rng.integers(low, high + 1, (count, 3))
        if levels:
            sizes[:, 2] = rng.choice(heights, count)
        return _stream(setting, bin_size, sizes, 1 - rng.random(count), low, types)

    return draw


def resampled(stream: Stream) -> Source:
    """The given boxes, drawn with replacement."""
    count = _enough(stream.bin_size, stream.sizes.prod(axis=1, dtype=float).mean())
    return lambda rng: stream.take(rng.integers(len(stream.sizes), size=count))


def cargo(rng: np.random.Generator) -> Stream:
    """Generated loads of a few kinds of box each: cartons for a pallet, crates for a container, or parcels."""
    kind, count = rng.choice(["cartons", "crates", "parcels"], p=[0.8, 0.12, 0.08]), int(rng.integers(3, 40))
    turns = np.full(count, UPRIGHT)
    if kind == "cartons":  # millimetres, in steps of 10
        bin_size = rng.choice([(1200, 800, 2000), (800, 700, 2000), (1200, 1000, 1600)], p=[0.4, 0.5, 0.1])
        types = 10 * rng.integers((25, 12, 10), (61, 41, 37), (count, 3))
        modular = rng.random(count) < rng.random()
        types[modular, :2] = (rng.choice(_MODULES, count) - 10 * rng.integers(3, size=(count, 2)))[modular]
    elif kind == "crates":  # centimetres, after Bischoff and Ratcliff's generator: no standing on a slender end
        bin_size = np.array((587, 233, 220))
        types = rng.integers((30, 25, 20), (121, 101, 81), (count, 3))
        turns = (types < 2 * types.min(axis=1, keepdims=True)) @ np.array(STANDING_ON)
    else:
        bin_size = rng.integers(300, 700, 3)
        types = 10 * rng.integers(6, bin_size.min() // 20 + 6, (count, 3))
        turns[:] = rng.choice([UPRIGHT, ANY_WAY])
    volumes = types.prod(axis=1, dtype=float)
    length = _enough(bin_size, volumes.mean())
    picks = rng.integers(count, size=length)
    if kind != "crates":  # equal boxes tend to arrive together
        picks = picks.repeat(rng.geometric(0.5, length))[:length]
    density = rng.uniform(0.15, 1, count) if kind == "cartons" else np.ones(count)
    return Stream(bin_size, types[picks], density[picks] / density.max(), turns[picks], int(types.min()), types)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    require(path.is_file(), f"there is no file {path}: give --sequences a .npz file")
    try:
        with zipfile.ZipFile(path) as archive:
            fits = sum(member.file_size for member in archive.infolist()) <= _MAX_DATA_SET_BYTES
        arrays = dict(np.load(path, allow_pickle=False)) if fits else {}
    except Exception as error:  # numpy, zipfile and zlib each have their own
        raise UserError(f"{path} is damaged or not a .npz file of numbers ({error}): save it with np.savez") from None
    require(fits, f"{path} unpacks to more than the limit of 1 GiB: split it")
    return {name: array for name, array in arrays.items() if np.asarray(array).dtype.kind in "iuf"}


def _whole_numbers(arrays: dict[str, np.ndarray]) -> bool:
    if "sizes" not in arrays:
        return False
    sides = np.atleast_1d(arrays["sizes"])[..., :3]
    return bool(np.all(sides == sides.round()))


def _possible(path: Path, name: str, array: np.ndarray, zero_allowed: bool = False) -> np.ndarray:
    """The sides or densities of a data set, as floats."""
    array = array.astype(float)
    possible = (array >= 0 if zero_allowed else array > 0) & (array < 1e9)  # which NaN is not
    if not possible.all():
        place = np.unravel_index(possible.argmin(), array.shape)
        wanted = "0 or more" if zero_allowed else "above 0"
        raise UserError(
            f"{path}, sequence {place[0]}, box {place[1]}: `{name}` holds {array[place]:g}: "
            f"make it a finite number, {wanted} and below 1e9"
        )
    return array


def _densities(path: Path, table: np.ndarray, arrays: dict[str, np.ndarray], setting: int) -> np.ndarray:
    if table.shape[2] == 4:
        return table[..., 3]
    if "density_255" in arrays and arrays["density_255"].shape == table.shape[:2]:
        return _possible(path, "density_255", arrays["density_255"], zero_allowed=True) / 255
    require(setting != 3, f"{path} has no density for each box: add them as a fourth column, or use --setting 1 or 2")
    return np.ones(table.shape[:2])


def sequences_domain(path: Path) -> str:
    return "discrete" if _whole_numbers(_read_arrays(path)) else "continuous"


def read_sequences(path: Path, setting: int, bin_size: tuple[float, ...] | None) -> list[Stream]:
    """A data set as .npz: `sizes` [N, T, 3], with the density as a fourth column or as `density_255` [N, T].

    Or else `setting2` and `setting13`, likewise but in thousandths. Without `bin_size` the bin is 10 x 10 x 10 for
    whole numbers, and 1 x 1 x 1 for fractions and thousandths.
    """
    arrays = _read_arrays(path)
    name = "sizes" if "sizes" in arrays else "setting2" if setting == 2 else "setting13"
    table = np.asarray(arrays.get(name, []))
    require(
        table.ndim == 3 and table.shape[2] in (3, 4) and table.size,
        f"{path} needs an array `sizes` of numbers with the shape (sequences, boxes, 3); it has {', '.join(arrays)}",
    )
    needed = table[..., 0].size * _BYTES_TO_READ_A_BOX
    machine.require_memory(needed, machine.free_memory(), f"the number of sequences in {path}")
    table = _possible(path, name, table) / (1 if name == "sizes" else 1000)
    density = _densities(path, table, arrays, setting)
    sizes, whole = table[..., :3], _whole_numbers(arrays)
    room = np.array(bin_size or (10 if whole else 1,) * 3)
    require(np.all((room > 0) & (room < 1e9)), "each side of --bin must be above 0 and below 1e9")
    scale = 1 if whole and np.all(room % 1 == 0) else 1000
    on_grid = all(np.allclose(x * scale, (x * scale).round(), rtol=1e-6, atol=0) for x in (sizes, room))  # or float32
    require(on_grid, f"{path} or --bin has sizes finer than thousandths: scale both to whole numbers")
    sizes, room = ((x * scale).round().astype(np.int64) for x in (sizes, room))
    loose = 3 if setting == 2 else 2  # the sides that may swap
    too_large = (np.sort(sizes[..., :loose]) > np.sort(room[:loose])).any(axis=-1) | (
        sizes[..., loose:] > room[loose:]
    ).any(axis=-1)
    for sequence, box in np.argwhere(too_large)[:1]:
        raise UserError(f"{path}, sequence {sequence}: box {box} can never fit the bin: give its size as --bin L W H")
    types = np.unique(sizes.reshape(-1, 3), axis=0)
    source = int(sizes.min()), types if len(types) <= 1000 else types[:0]
    return [_stream(setting, room, *each, *source) for each in zip(sizes, density / max(1, density.max()), strict=True)]
