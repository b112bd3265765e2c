"""Opening a game. Importing this file loads neither of the two."""

from importlib.util import find_spec

from common.errors import require
from envs.pixels.interface import Game

_PACKAGES = {  # module: the distribution that holds it
    "carracing": {"numba": "numba", "gymnasium": "gymnasium", "Box2D": "Box2D", "pygame": "pygame-ce"},
    "doom": {"numba": "numba", "vizdoom": "vizdoom"},
}


def check_installed(env_id: str) -> None:
    """Refuse an unknown game, or one whose packages are missing, without importing any."""
    require(env_id in _PACKAGES, f"unknown --env-id {env_id}: choose {' or '.join(_PACKAGES)}")
    missing = " ".join(package for module, package in _PACKAGES[env_id].items() if not find_spec(module))
    require(not missing, f"--env-id {env_id} needs optional packages: pip install {missing}")


def make_game(env_id: str, *, action_repeat: int, reference: bool = False) -> Game:
    """With `reference`, gymnasium itself moves and draws the car. Doom is always the real engine."""
    check_installed(env_id)
    if env_id == "doom":
        from envs.pixels.doom import Doom

        return Doom(action_repeat)
    from envs.pixels.car import FastCar, ReferenceCar

    return ReferenceCar(action_repeat) if reference else FastCar(action_repeat)
