"""The installed face: `load_policy`, and the commands. Each script runs as one, just as it does from a checkout."""

import importlib
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from plainrl.imports import ours_first

__all__ = [
    "add_to_path",
    "es_world_models_mpi",
    "load",
    "load_policy",
    "main",
    "mapf_ppo_ray",
    "meta_rl_amago_style",
    "pct_acktr",
    "ppo_trxl_jax",
]

_HERE = Path(__file__).resolve().parent
_HOME = _HERE if (_HERE / "envs").is_dir() else _HERE.parent  # a wheel, or else a checkout


def load(script: str) -> ModuleType:
    """Import a script, as in `load("ppo_trxl_jax").train(...)`."""
    add_to_path()
    return importlib.import_module(script)


def load_policy(
    path: str | Path, *, deterministic: bool = False, script: str | Path | None = None, **options: Any
) -> Any:
    """The policy in a checkpoint or run folder, with `reset()` and `act(observation, reward, action_mask)`.

    It samples its actions unless it is `deterministic`. `script` is the file of the copy that trained it, if that is
    not found by itself. A packing checkpoint gives a `Packer`, which takes the `options`. See docs/using.md.
    """
    with ours_first(_HOME):
        from plainrl import policies

        return policies.load_policy(Path(path), deterministic, Path(script) if script else None, options)


def ppo_trxl_jax() -> None:
    _run("ppo_trxl_jax.py")


def pct_acktr() -> None:
    _run("pct_acktr.py")


def mapf_ppo_ray() -> None:
    _run("mapf_ppo_ray.py")


def meta_rl_amago_style() -> None:
    _run("meta_rl_amago_style.py")


def es_world_models_mpi() -> None:
    _run("es_world_models_mpi.py")


def main() -> None:
    """The command `plainrl`, whose verb `plot` compares runs, and whose verb `new` copies a script."""
    add_to_path()
    import tyro

    from common.cli import without_traceback
    from plainrl.new import NewArgs, new
    from plainrl.plot import PlotArgs, plot

    verbs = dict[str, Any](plot=PlotArgs, new=NewArgs)
    with without_traceback():
        args = tyro.extras.subcommand_cli_from_dict(verbs, prog="plainrl")
        print(new(args) if isinstance(args, NewArgs) else plot(args))


def _run(script: str) -> None:
    add_to_path()
    runpy.run_path(str(_HOME / script), run_name="__main__")


def add_to_path() -> None:
    """Let this program import the scripts, `common`, `envs` and `extras`."""
    if sys.path[:1] != [str(_HOME)]:
        sys.path.insert(0, str(_HOME))
