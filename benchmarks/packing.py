"""The --any-order figures in benchmarks/README.md. Use an idle machine; `against-py3dbp` needs that package.

python benchmarks/packing.py public --items BR1.txt
python benchmarks/packing.py public --items BR1.txt --min-support 1
python benchmarks/packing.py public --items bed_bpp_5_orders.json --on-full new-bin --min-support 0.75
python benchmarks/packing.py sequences
python benchmarks/packing.py cut-bins
python benchmarks/packing.py large-file
python benchmarks/packing.py against-py3dbp --items BR1.txt
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))

import pct_acktr as pct
from extras.pct.orders import read_orders

_SEQUENCES = Path(__file__).parents[1] / "tests" / "data" / "pct" / "sequences_discrete.npz"


def _pack(sizes: np.ndarray, bin_size: tuple[float, float, float], **flags: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        items = Path(folder, "boxes.csv")
        np.savetxt(items, sizes, "%d", ",", header="length,width,height", comments="")
        return pct.evaluate(
            pct.EvalArgs(items=items, bin=bin_size, any_order=True, min_support=0, keep_sums=True, **flags)
        )


def public(
    items: Path,
    first: int = 0,
    count: int = 20,
    seconds: float = 10,
    on_full: Literal["skip", "new-bin"] = "skip",
    min_support: float = 0,
) -> dict[str, Any]:
    """The orders or problems of a BED-BPP or OR-Library file."""
    flags: dict[str, Any] = dict(items=items, any_order=True, time_limit=seconds, on_full=on_full)
    orders = read_orders(items)[first : first + count]
    began = time.process_time()
    results = [pct.evaluate(pct.EvalArgs(order=order.name, min_support=min_support, **flags)) for order in orders]
    bins = [each for result in results for each in result["per_bin"]]
    return {
        "utilisation": np.mean([result["score"] for result in results]),
        "cpu_seconds_an_order": (time.process_time() - began) / len(orders),
        "bins": len(bins),
        "heights": [each["height"] for each in bins],
        "least_support": min(each["least_support"] for each in bins),
    }


def sequences(first: int = 0, count: int = 20, seconds: float = 10) -> dict[str, Any]:
    """Setting 2: one bin from the first 60 boxes of each fixed sequence."""
    orders = np.load(_SEQUENCES)["sizes"][first : first + count, :60]
    scores = [_pack(sizes, (10, 10, 10), setting=2, on_full="skip", time_limit=seconds)["score"] for sizes in orders]
    return {"utilisation": np.mean(scores), "least": min(scores)}


def _cut(size: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Pieces of a bin, shuffled and turned about the vertical."""
    pieces = [size]
    while len(pieces) < count:
        piece = pieces.pop(int(np.argmax([each.prod() * rng.random() for each in pieces])))
        axis = rng.choice(3, p=piece / piece.sum())
        length = rng.integers(piece[axis] // 4 + 1, 3 * piece[axis] // 4 + 1)
        pieces += [np.where(np.arange(3) == axis, part, piece) for part in (length, piece[axis] - length)]
    return rng.permutation([piece[[1, 0, 2]] if rng.random() < 0.5 else piece for piece in pieces])


def cut_bins(seed: int = 0, each: int = 5, seconds: float = 10, most: int = 30) -> dict[int, str]:
    """For each number of pieces, how many orders go back into one bin."""
    rng, results = np.random.default_rng(seed), {}
    for count in (*range(5, 13), *range(15, most + 1, 5)):
        sizes = rng.integers(60, 140, (each, 3))
        bins = [_pack(_cut(size, count, rng), tuple(size.tolist()), time_limit=seconds)["bins"] for size in sizes]
        results[count] = f"{bins.count(1)} of {each}"
    return results


def large_file(seconds: float = 10) -> dict[str, Any]:
    """Seconds that 10,000 boxes take, once the libraries are loaded."""
    rng, results = np.random.default_rng(0), {}
    cartons = rng.integers((250, 120, 100), (600, 400, 360), (10_000, 3))
    cases = {
        "warm-up": (cartons[:1], (1200, 800, 2000)),
        "all different, on pallets": (cartons, (1200, 800, 2000)),
        "20 sizes, on pallets": (cartons[rng.integers(20, size=10_000)], (1200, 800, 2000)),
        "20 sizes, in containers": (cartons[rng.integers(20, size=10_000)], (12032, 2352, 2393)),
    }
    for name, (sizes, bin_size) in cases.items():
        began = time.monotonic()
        result = _pack(sizes, bin_size, time_limit=seconds)
        results[name] = {"seconds": time.monotonic() - began, "bins": result["bins"], "score": result["score"]}
    return results


def against_py3dbp(items: Path | None = None, count: int = 20) -> dict[str, Any]:
    """Its first bin, largest boxes first, on a file or on the orders of `sequences`. It turns any box any way."""
    from py3dbp import Bin, Item, Packer

    problems: list[tuple[Any, Any]] = [((10, 10, 10), sizes[:60].tolist()) for sizes in np.load(_SEQUENCES)["sizes"]]
    if items:
        problems = [(order.bin_size, [item.size for item in order.items]) for order in read_orders(items)]
    scores, whole, floating, placed = [], 0, 0, 0
    for bin_size, sizes in problems[:count]:
        packer = Packer()
        packer.add_bin(Bin("bin", *bin_size, 1))
        for size in sizes:
            packer.add_item(Item("box", *size, 0))
        packer.pack(bigger_first=True)
        boxes = packer.bins[0].items
        low = np.array([box.position for box in boxes], float)
        high = low + np.array([box.get_dimension() for box in boxes], float)
        is_over = ((low[:, None, :2] < high[:, :2]) & (low[:, :2] < high[:, None, :2])).all(-1)
        floating += int(((low[:, 2] > 0) & ~(is_over & (low[:, None, 2] == high[:, 2])).any(1)).sum())
        scores.append((high - low).prod(1).sum() / np.array(bin_size, float).prod())
        whole, placed = whole + (len(boxes) == len(sizes)), placed + len(boxes)
    return {"utilisation": np.mean(scores), "orders_in_one_bin": whole, "floating": floating, "placed": placed}


if __name__ == "__main__":
    functions = public, sequences, cut_bins, large_file, against_py3dbp
    benchmarks = {each.__name__.replace("_", "-"): each for each in functions}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(benchmarks), indent=2))
