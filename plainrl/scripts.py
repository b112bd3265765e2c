"""The five scripts."""

from pathlib import Path

from common.checkpoint import BUNDLED_POLICIES

HOME = BUNDLED_POLICIES.parent
SCRIPT_OF_METHOD = {
    "ppo_trxl": "ppo_trxl_jax",
    "meta_rl": "meta_rl_amago_style",
    "mapf": "mapf_ppo_ray",
    "world_models": "es_world_models_mpi",
    "pct": "pct_acktr",
}


def script_file(name: str) -> Path:
    return HOME / f"{name}.py"
