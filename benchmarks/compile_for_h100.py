"""Compile PPO for an H100 with XLA's GPU compiler, on a Linux machine that needs no GPU.

    make compile-for-h100                                              every preset, and `eval` of the bundled policy
    make compile-for-h100 FLAGS="--num-envs 1024 --num-devices 2"      training with these flags

It prints each program's memory and kernels, and the places at which the GPU would wait for the host to read a
condition. Nothing runs, so it says nothing about values or speed.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

import ppo_trxl_jax as ppo
from common import jax_tools
from common.cli import parse_train_args
from envs.jax_env import unstarted
from extras.ppo_trxl import evaluation, scans

# NVIDIA's figures for the H100 SXM with 80 GB, as XLA's GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


def compile_iteration(args: ppo.Args) -> None:
    """The programs of one iteration, but for the log and the statistics. Each is given shapes, and returns shapes."""
    agent = ppo.Agent(args, ppo.make_env(args))
    shapes = jax.eval_shape(partial(ppo.init_state, agent), np.uint32(0))
    place = partial(_placed, args.num_devices or 1)
    params, optimizer, episodes, memory = map(place, shapes, jax_tools.specs_of(ppo.TrainState).values())
    _, steps, last_value = ppo.rollout(agent, params, episodes, memory)
    batch = ppo.Batch(memory, steps, *ppo.advantages_and_targets(agent, params, steps, last_value))
    minibatches = np.zeros((args.num_minibatches, args.minibatch_envs), np.int32)
    scans.learn((ppo.gradient_step, agent), [batch, 0.0, 0.0], (params, optimizer), minibatches)
    ppo.next_memory(agent, memory, steps)


def compile_evaluation() -> None:
    _, args = evaluation.open_checkpoint(ppo.EvalArgs(), ppo.Args)
    agent = ppo.Agent(args, ppo.make_env(args))
    params = jax.eval_shape(partial(ppo.init_params, agent), np.uint32(0))
    episodes = jax.eval_shape(partial(unstarted, agent.env, count=evaluation.NUM_ENVS), jax.random.PRNGKey(0))
    cache = evaluation.empty_cache.eval_shape(agent, params, evaluation.NUM_ENVS)
    evaluation.play_chunk((ppo.rollout_step, agent), *_placed(1, (params, (episodes, cache)), jax_tools.REPLICATED))


@cache
def _mesh(num_devices: int) -> Mesh:
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=f"1x1x{num_devices}")
    return Mesh(topology.devices, (jax_tools.AXIS,))


def _placed(num_devices: int, shapes: Any, spec: Any) -> Any:
    sharding = NamedSharding(_mesh(num_devices), spec)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


@contextmanager
def _table(title: str) -> Iterator[None]:
    print(f"\n| {title} | GiB | kernels | loops of unknown length | branches |\n|---|---|---|---|---|")
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(jax_tools, "run_program", lambda program, _: program.out_info),
        jax_tools.inspecting_programs(lambda program: print(_row(program), flush=True)),
    ):
        yield


def _row(program: Any) -> str:
    lines = program.as_text().splitlines()
    name = lines[0].removeprefix("HloModule jit_").partition(",")[0]

    def operations(kinds: str) -> list[str]:
        return [line for line in lines if re.search(rf" ({kinds})\(", line)]

    kernels = operations("fusion|custom-call")
    open_loops = [line for line in operations("while") if "known_trip_count" not in line]
    gibibytes = jax_tools.planned_bytes(program) / 2**30
    return f"| `{name}` | {gibibytes:.2f} | {len(kernels):,} | {len(open_loops)} | {len(operations('conditional'))} |"


def main() -> None:
    jax.devices()  # loads the CUDA plugin
    given = sys.argv[1:]
    presets = {preset: ["--preset", preset] for preset in ppo.PRESETS}
    presets["gym"] += ["--env-id", "MemoryChain"]  # a call back into Python compiles only for a GPU that is there
    for words in [given] if given else presets.values():
        with _table(f"`{' '.join(words)}`"):
            compile_iteration(parse_train_args(ppo.Args, words))
    if not given:
        with _table("`eval`"):
            compile_evaluation()


if __name__ == "__main__":
    main()
