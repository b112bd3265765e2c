"""The migration of stored runs from format 1 to format 2. Files are upgraded as they are read, and never rewritten.

Format 1 is that of the releases 3ac3909 and 3955285. The first had fewer flags, and saved no spaces and no script.
"""

import importlib
from pathlib import Path
from typing import Any

from common.files import digest

FORMAT_VERSION = 2

Fields = dict[str, Any]

_SCRIPTS_OF_3955285 = {
    "b23da79f9c1258f6f5af14d7fcb3aaa9805bbbc6b878cb48d312c6740c6639b2": "ppo_trxl_jax.py",
    "25aeb3c77420a5bb32ead695c56f120c536af0549f3f50415287a00145675cb8": "meta_rl_amago_style.py",
    "badf44feb27062c3dfb072fb7fdb5e8a6780f5c05541b37fd98b931df57189f8": "mapf_ppo_ray.py",
    "256837e606248ea4eb077f09083b4ba98275ea339b760c7742b654c3fdeddb7e": "es_world_models_mpi.py",
    "6c890be6353d904b5d9528ea1a53b4b74aaf8b453eea01b44fe2a43c9aa36cfc": "pct_acktr.py",
}


def upgrade_config(config: Fields) -> None:
    """A run folder's config.json, in place."""
    if config["format"] == 1:
        _adopt_stock_scripts(config)
        _upgrade_method(config["args"], {}, {})


def upgrade_checkpoint(header: Fields, tensors: Fields) -> None:
    """In place. There are no `tensors` if only the header was read."""
    if header["format"] == 1:
        _adopt_stock_scripts(header["progress"])
        _upgrade_method(header["settings"], header["progress"], tensors)
        ppo = importlib.import_module("common._upgrade_ppo_trxl")
        if header["progress"].get("spaces") and hasattr(ppo, "upgrade_spaces"):
            ppo.upgrade_spaces(header["progress"]["spaces"])


def _adopt_stock_scripts(fields: Fields) -> None:
    """A run of an unedited script of that release is today's script's own."""
    for record in filter(None, [fields.get("script"), *fields.get("earlier_scripts", [])]):
        if name := _SCRIPTS_OF_3955285.get(record["sha256"]):
            record.update(name=name, sha256=digest(Path(__file__).parents[1] / name))


def _upgrade_method(settings: Fields, progress: Fields, tensors: Fields) -> None:
    """A method is known by a flag that only it has, since a user's copy may have renamed it."""
    methods = dict(window_grad="ppo_trxl", k_episodes="meta_rl", svo="mapf", mixtures="world_models", leaf_holder="pct")
    for name, method in methods.items():
        if name in settings:
            importlib.import_module(f"common._upgrade_{method}").upgrade(settings, progress, tensors)
            return
