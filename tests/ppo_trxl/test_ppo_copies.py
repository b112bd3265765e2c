"""Copies of the script with a researcher's edits, among them those of docs/modifying.md."""

import json
import re
import shlex
import sys

import jax
import numpy as np
import pytest
from launching import PPO, ROOT, assert_same_run, call, latest, refusal, rows
from numpy.testing import assert_array_equal

import plainrl
import ppo_trxl_jax as ppo
from common.checkpoint import load_checkpoint, save_checkpoint
from common.errors import UserError

TINY = shlex.split("--preset smoke --num-layers 1 --no-gating --num-devices 2 --total-timesteps 384")


def write_copy(folder, name, edits):
    text = PPO.read_text()
    for before, after in edits:
        assert text.count(before) == 1, before
        text = text.replace(before, after)
    (folder / name).write_text(text)
    return folder / name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("copies")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path)
        yield path


def example(folder, heading):
    """The copy that a section of the docs makes, the flags of its command, and the number of places that it edits."""
    section = (ROOT / "docs" / "modifying.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    *diffs, (_, command) = re.findall(r"```(\w*)\n(.*?)```", section, re.DOTALL)
    edits = [
        ["".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-"] for _, diff in diffs
    ]
    _, name, *flags = shlex.split(command.replace("\\\n", ""))
    return write_copy(folder, name, edits), flags, len(edits)


def score(run_dir):
    return json.loads((run_dir / "summary.json").read_text())["score"]


def test_rnd_solves_deep_sea_where_the_baseline_scores_0_and_resumes_exactly(folder, tmp_path):
    pytest.importorskip("gymnax")
    copy, flags, places = example(folder, "Random network distillation in PPO")
    assert places <= 8
    assert call(copy, *flags, "--run-dir", tmp_path / "rnd") == 0
    assert score(tmp_path / "rnd") > 0.9

    assert call(copy, *flags, "--run-dir", tmp_path / "broken", "--max-minutes", 0) == 0
    assert latest(tmp_path / "broken")["rnd/optimizer/0/count"] == 1
    assert call(copy, "--run-dir", tmp_path / "broken", "--resume") == 0
    assert_same_run(tmp_path / "rnd", tmp_path / "broken")

    assert call(copy, *flags, "--rnd-coef", 0, "--run-dir", tmp_path / "baseline") == 0
    assert abs(score(tmp_path / "baseline")) < 0.01


def test_an_lstm_solves_the_chain(folder, tmp_path):
    copy, flags, places = example(folder, "An LSTM as PPO's memory")
    assert places <= 2
    assert call(copy, *flags, "--run-dir", tmp_path) == 0
    assert score(tmp_path) > 0.9 and "params/blocks_0/cell/hf/kernel" in latest(tmp_path)
    assert all(row["losses/ratio_error"] < 1e-5 for row in rows(tmp_path))


# One copy serves the other tests. It has one more layer, four more fields of state, and Python that counts on the host.
ADDITIONS = {  # after each of these lines
    'heads of size K, A actions.\n"""\n': "from __future__ import annotations\n",
    "        self.critic = Head(args, outputs=1, gain=1.0)\n": "        self.more = nn.Dense(args.width)\n",
    "action_mask: jax.Array | None) -> tuple[Policy, jax.Array]:\n": "        features = self.more(features)\n",
    "age: jax.Array) -> StepOutput:  # [B]\n": "        jax.debug.callback(seen.add, observation.values[:, 0])\n",
    "    params: Params\n    optimizer: optax.OptState\n": """\
    returns: Sharded[jax.Array]
    key: jax.Array
    rate: float
    table: dict
""",
    "        params=params,\n": """\
        returns=jnp.zeros((agent.args.num_envs, 3)),
        key=jax.random.key(seed),
        rate=1.0,
        table={},
""",
    "            batch = Batch(state.memory, steps, advantage, target)\n": """\
            seen.counts.update(np.ravel(steps.age).tolist())
            returns = state.returns + state.rate * steps.reward[:, 3:6] + jax.random.normal(state.key)
            state = state._replace(returns=returns, key=jax.random.fold_in(state.key, 1), rate=float(state.rate) * 0.9)
            if args.seed == 13 and iteration == 1:
                state = state._replace(table={"late": 1})
""",
    "from extras import ppo_trxl as extras\n": """\
from collections import Counter
class Seen:
    counts = Counter()
    clocks = []
    add = clocks.extend
seen = Seen()
""",
}


@pytest.fixture(scope="module")
def deeper(folder):
    """The copy, a run of it, and what its Python saw in that run."""
    copy = write_copy(folder, "deeper.py", [(line, line + added) for line, added in ADDITIONS.items()])
    assert call(copy, *TINY, "--run-dir", folder / "deeper") == 0
    module = sys.modules["deeper"]
    return copy, folder / "deeper", module.seen.counts.total(), np.array(module.seen.clocks)


def test_the_users_python_runs_only_on_real_data(deeper):
    """MemoryChain's first input is the time left, which is never 0 while the agent acts."""
    *_, counted, clocks = deeper
    assert counted == 3 * 8 * 16
    assert len(clocks) == 3 * 8 * (16 + 1)  # and one bootstrap after each rollout
    assert np.count_nonzero(clocks) >= 3 * 8 * 16


def test_new_fields_of_the_state_resume_exactly(deeper, tmp_path):
    copy, unbroken, *_ = deeper
    assert call(copy, *TINY, "--run-dir", tmp_path, "--max-minutes", 0) == 0
    assert len(rows(tmp_path)) == 1
    assert call(copy, "--run-dir", tmp_path, "--resume") == 0
    assert_same_run(unbroken, tmp_path)
    tensors = latest(tmp_path)
    assert tensors["returns"].shape == (8, 3) and tensors["key"].any() and tensors["rate"] == 0.9 * 0.9 * 0.9


def test_a_field_that_could_not_be_resumed_is_refused_by_name(deeper, tmp_path, capsys):
    assert "field table" in refusal(capsys, deeper[0], *TINY, "--seed", 13, "--run-dir", tmp_path)
    assert len(rows(tmp_path)) == 1 and latest(tmp_path)["rate"] == 0.9


def test_a_sharded_field_needs_a_share_for_each_device(folder, capsys):
    field = "    memory: Sharded[Memory]\n"
    copy = write_copy(folder, "unshared.py", [(field, field + "    total: Sharded[float] = 0.0\n")])
    assert "field total is Sharded" in refusal(capsys, copy, *TINY, "--run-dir", folder / "unshared")


def test_the_parent_refuses_weights_that_it_would_not_use(deeper, capsys):
    run_dir = deeper[1]
    assert "more/bias" in refusal(capsys, PPO, "eval", "--checkpoint", run_dir, "--other-script")
    with pytest.raises(UserError, match="more/bias"):
        plainrl.load_policy(run_dir, script=PPO)


def test_a_copy_with_one_more_layer_loads_what_fits_and_names_the_rest(deeper, tmp_path, capsys):
    copy, run_dir, *_ = deeper
    trained = load_checkpoint(run_dir, "ppo_trxl")
    parents = {name: x for name, x in trained.tensors.items() if name.startswith("params/") and "/more/" not in name}
    save_checkpoint(tmp_path / "parent.safetensors", trained._replace(tensors=parents))
    frozen = *TINY, "--learning-rate", 0, "--seed", 1
    loading = *frozen, "--load-model", tmp_path / "parent.safetensors", "--run-dir", tmp_path / "loaded"

    assert "--load-partly" in refusal(capsys, copy, *loading)
    assert call(copy, *loading, "--load-partly") == 0
    assert "more/bias, more/kernel" in capsys.readouterr().err
    assert call(copy, *frozen, "--run-dir", tmp_path / "new") == 0
    loaded, new = latest(tmp_path / "loaded"), latest(tmp_path / "new")
    for name in [*parents, "params/more/kernel"]:
        assert_array_equal(loaded[name], parents.get(name, new[name]), err_msg=name)
    assert not np.array_equal(new["params/encoder/kernel"], parents["params/encoder/kernel"])


def test_without_jit_the_loss_sees_numbers(monkeypatch, tmp_path):
    printed = []
    loss = ppo.ppo_loss

    def printing_loss(agent, params, batch, ent_coef):
        total, metrics = loss(agent, params, batch, ent_coef)
        printed.append((str(metrics["entropy"]), float(jax.lax.stop_gradient(metrics["entropy"])), batch.steps.age))
        return total, metrics

    monkeypatch.setattr(ppo, "ppo_loss", printing_loss)
    sizes = dict(num_envs=2, num_steps=2, window_mem=0, window_grad=2, width=2, num_heads=1, num_layers=1, gating=False)
    once = dict(total_timesteps=4, update_epochs=1, num_minibatches=1)
    with jax.disable_jit():
        ppo.train(ppo.Args(preset="smoke", **sizes, **once, num_devices=2, run_dir=tmp_path))
    [(text, entropy, age)] = printed
    assert "0.69" in text and entropy == rows(tmp_path)[0]["losses/entropy"] and age.tolist() == [[0, 1], [0, 1]]
