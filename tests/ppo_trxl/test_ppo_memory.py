"""PPO's memory estimate, which comes from the programs that XLA compiled."""

from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from launching import PPO, refusal, rows

import ppo_trxl_jax as ppo
from common import jax_tools
from common.errors import UserError
from common.jax_tools import SHARDED, Sharded, data_parallel, inspecting_programs, make_mesh, planned_bytes
from envs.jax_catalog import make_env
from extras.ppo_trxl.memory_estimate import require_memory, require_planned_memory


def card(gibibytes):
    """A mesh of one GPU, of whose memory JAX takes three quarters."""
    gpu = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 0.75 * gibibytes * 2**30})
    return SimpleNamespace(size=1, local_devices=[gpu])


def test_each_program_is_shown_once_with_its_bytes_on_one_device():
    @data_parallel(outputs=SHARDED)
    def repeat(times, x):
        return jax.numpy.tile(x, times)

    mesh = make_mesh(ppo.Args(preset="smoke", num_devices=2), 2)
    x = jax.device_put(np.ones(2000, np.float32), jax.NamedSharding(mesh, SHARDED))
    programs = []
    with inspecting_programs(programs.append):
        for times in (2, 50, 2):
            repeat(times, x)
    assert list(map(planned_bytes, programs)) == pytest.approx([4000 * (1 + 2), 4000 * (1 + 50)], rel=0.01)


def test_the_papers_network_fits_an_8_gb_card_and_a_smaller_one_hears_of_chunk_steps(monkeypatch):
    args = ppo.Args(env_id="MemoryChain")
    shapes = jax.eval_shape(partial(ppo.init_state, ppo.Agent(args, make_env("MemoryChain", 5))), 0)
    two_states = 2 * jax_tools.size_in_bytes(shapes)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    assert require_memory(args, shapes, card(4)) < 2 * 2**30  # learning is not guessed at
    assert require_planned_memory(args, 3 * 2**30, shapes, card(8)) == 3 * 2**30 + two_states
    with pytest.raises(UserError, match=r"lower --chunk-steps \(now 16384\)"):
        require_planned_memory(args, 3 * 2**30, shapes, card(4))
    with pytest.raises(UserError, match="lower --num-envs"):  # no micro-batch makes the rollout fit
        require_memory(args, shapes, card(1))


def test_a_new_field_of_the_state_counts_by_its_sharding(monkeypatch):
    class State(NamedTuple):
        everywhere: Any
        shared: Sharded[Any]
        episodes: Sharded[Any]
        memory: Sharded[Any]

    args = ppo.Args(preset="smoke")
    shapes = jax.eval_shape(partial(ppo.init_state, ppo.Agent(args, make_env("MemoryChain", 5))), 0)
    two_cards = SimpleNamespace(size=2, local_devices=card(80).local_devices)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    table = jax.ShapeDtypeStruct((8, 1000), np.uint8)
    states = [State(*fields, shapes.episodes, shapes.memory) for fields in [((), ()), (table, ()), ((), table)]]
    for estimate in (partial(require_memory, args), partial(require_planned_memory, args, 0)):
        neither, replicated, sharded = (estimate(state, two_cards) for state in states)
        assert (replicated - neither, sharded - neither) == (2 * 8000, 8000)  # the last state and the next


def test_a_run_whose_programs_do_not_fit_is_refused_before_its_first_step(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(jax_tools, "planned_bytes", lambda *_: 2**50)
    assert "lower --chunk-steps" in refusal(capsys, PPO, "--preset", "smoke", "--width", 6, "--run-dir", tmp_path)
    assert not rows(tmp_path) and not (tmp_path / "checkpoints").exists()
