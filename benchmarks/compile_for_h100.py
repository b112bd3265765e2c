"""Compile PPO for an H100 with XLA's GPU compiler, on a Linux machine that needs no GPU.

    make compile-for-h100 FLAGS="--num-envs 1024 --num-devices 2"

It takes the script's flags, and prints each program's memory and kernels, and the places at which the GPU would wait
for the host to read a condition. Nothing runs, so it says nothing about values or speed.
"""

import os
import re
import sys
from functools import partial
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
from extras.ppo_trxl import scans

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


def compile_iteration(agent: ppo.Agent, mesh: Mesh) -> list[Any]:
    """The programs of one iteration, but for the log and the statistics. Each is given shapes, and returns shapes."""
    args = agent.args
    shapes = jax.eval_shape(partial(ppo.init_state, agent), np.uint32(0))

    def placed(part: Any, spec: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), part)

    params, optimizer, episodes, memory = map(placed, shapes, jax_tools.specs_of(ppo.TrainState).values())
    programs: list[Any] = []
    without_running = mock.patch.object(jax_tools, "run_program", lambda program, _: program.out_info)
    with without_running, jax_tools.inspecting_programs(programs.append):
        _, steps, last_value = ppo.rollout(agent, params, episodes, memory)
        batch = ppo.Batch(memory, steps, *ppo.advantages_and_targets(agent, params, steps, last_value))
        minibatches = np.zeros((1, args.minibatch_envs), np.int32)
        scans.learn((ppo.gradient_step, agent), [batch, 0.0, 0.0], (params, optimizer), minibatches)
        ppo.next_memory(agent, memory, steps)
    return programs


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
    args = parse_train_args(ppo.Args, sys.argv[1:])
    jax.devices()  # loads the CUDA plugin
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100, topology=f"1x1x{args.num_devices or 1}"
    )
    mesh = Mesh(topology.devices, (jax_tools.AXIS,))
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        programs = compile_iteration(ppo.Agent(args, ppo.make_env(args)), mesh)
    print("| program | GiB | kernels | loops of unknown length | branches |\n|---|---|---|---|---|")
    for program in programs:
        print(_row(program))


if __name__ == "__main__":
    main()
