"""Gymnasium's race track for a seed, as arrays. N tiles, K kerb stones."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from envs.pixels.stock_car import StockCar


class Track(NamedTuple):
    """Shared between episodes, so never written to."""

    centre_line: np.ndarray  # [N, 3] heading, x, y
    tiles: np.ndarray  # [N, 4, 2] float32 corners, in the order in which Box2D holds them
    bounds: np.ndarray  # [N, 4] float32 lowest x and y, then highest x and y, of each tile
    quads: np.ndarray  # [N + K, 4, 2] corners to paint: the tiles, then the kerbs
    colours: np.ndarray  # [N + K, 3] uint8, before any tile is touched


@cache
def _builder() -> StockCar:
    return StockCar()


@lru_cache(maxsize=256)  # 50 kB each
def make_track(seed: int) -> Track:
    env = _builder()
    env.begin(seed)
    outlines = [tile.fixtures[0].shape.vertices for tile in env.road]
    # Box2D keeps the convex hull, which for the tile that closes the loop can be a triangle.
    tiles = np.array([(outline + outline[-1:])[:4] for outline in outlines], np.float32)
    painted = sorted(env.road_poly, key=lambda quad: isinstance(quad[1], tuple))  # only a kerb's colour is a tuple
    return Track(
        centre_line=np.array(env.track)[:, 1:],
        tiles=tiles,
        bounds=np.hstack([tiles.min(axis=1), tiles.max(axis=1)]),
        quads=np.array([corners for corners, _ in painted]),
        colours=np.array([colour for _, colour in painted]).astype(np.uint8),
    )
