"""The tile encoder and the skip connection, against plain NumPy, and on a task that needs them to look."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import rows
from numpy.testing import assert_allclose
from scipy.special import softmax

import ppo_trxl_jax as ppo
from envs.jax_catalog import make_env
from envs.jax_env import JaxEnv
from envs.packed import Observation
from extras.ppo_trxl import dynamics_loss, encoders
from extras.ppo_trxl.normalization import Moments
from extras.ppo_trxl.tile_kernel import embed_tiles
from plainrl import load_policy


def weighted_and_centred(features):  # [..., tiles, features of a tile]
    weighted = 2 * features / np.maximum(features.sum(-2, keepdims=True), 1) ** (1 / 3)
    return weighted - weighted.mean(-2, keepdims=True)


@partial(jax.jit, static_argnums=0)
def embeddings_and_gradient(backend, bits, table, cotangent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        tiles, backward = jax.vjp(lambda table: embed_tiles(bits, table, cotangent.shape[-2]).mT, table)
        return tiles, backward(cotangent)[0]


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@settings(max_examples=15)
@given(st.sampled_from([(1, 8), (5, 3), (7, 83)]), st.sampled_from([0, 0.05, 0.5, 1]), st.integers(0, 1000))
def test_tile_embeddings_and_their_gradient_equal_the_dense_ones(backend, shape, density, seed):
    rng = np.random.default_rng(seed)
    features = rng.random((2, 3, *shape)) < density
    table, cotangent = rng.normal(size=(shape[1], 4)), rng.normal(size=(2, 3, shape[0], 4))
    tiles, gradient = embeddings_and_gradient(
        backend, np.packbits(features.reshape(2, 3, -1), axis=-1), table, cotangent
    )
    centred = weighted_and_centred(features)
    assert_allclose(tiles, centred @ table, atol=1e-4)
    assert_allclose(gradient, np.einsum("abnc,abne->ce", centred, cotangent), atol=1e-4)


@pytest.mark.parametrize("scale_inputs", [False, True])
def test_the_encoder_follows_its_formulas(scale_inputs, monkeypatch):
    rng = np.random.default_rng(0)
    gains = np.array([1, 2, 3, 4, 5, 6.0])
    env = JaxEnv(None, None, 2, num_bits=30, num_tiles=6)
    if scale_inputs:
        monkeypatch.setattr(encoders, "input_scale", lambda *_: np.hstack([gains.repeat(5), [7, 8]]))
    features, values = rng.random((6, 5)) < 0.4, rng.normal(size=2).astype(np.float32)
    observation = Observation(np.packbits(features)[None], values[None])
    encoder = encoders.MapEncoder(ppo.Args(tile_width=3, frame_width=10), env)
    shapes = jax.eval_shape(encoder.init, jax.random.PRNGKey(0), observation)["params"]
    params = jax.tree.map(lambda leaf: 0.02 * rng.normal(size=leaf.shape), shapes)
    weights = params["TileEncoder_0"]

    def layer(name, x):
        return np.ravel(x) @ weights[name]["kernel"] + weights[name]["bias"]

    weights["table"] *= 50
    tiles = weighted_and_centred(features) @ weights["table"]
    gain = np.exp(30 * weights["log_gain"]) * gains**scale_inputs
    attention = softmax(5 * layer("steer", values).reshape(4, 6) + 3 * np.log(gain), axis=1)
    expected = values * np.array([7, 8]) ** scale_inputs @ params["kernel"] + params["bias"]
    expected += layer("from_map", 0.3 * gain * tiles.T) + layer("from_glimpses", attention @ tiles)
    assert_allclose(jax.jit(encoder.apply)({"params": params}, observation)[0], expected, atol=1e-5)


def test_it_learns_to_name_the_tile_that_is_pointed_at_and_plays_so_when_loaded(tmp_path):
    flags = dict(tile_width=4, frame_width=32, normalize_observations=True, gamma=0, learning_rate=3e-3, num_envs=32)
    ppo.train(ppo.Args(preset="smoke", env_id="toy_envs:pointing", total_timesteps=40_000, run_dir=tmp_path, **flags))
    assert rows(tmp_path)[0]["charts/episodic_return"] < 0.45 < 0.9 < rows(tmp_path)[-1]["charts/episodic_return"]
    assert max(row["losses/ratio_error"] for row in rows(tmp_path)) < 1e-4

    env = make_env("toy_envs:pointing")
    observations, answers = jax.vmap(env.reset)(jax.random.split(jax.random.PRNGKey(1), 100))
    assert jnp.mean(load_policy(tmp_path, deterministic=True).act(np.array(observations)) == answers) > 0.9


@pytest.mark.parametrize("env_id", ["MemoryChain", "meta_envs:OnlyAPicture"])
def test_the_cpu_preset_also_takes_an_environment_without_tiles(tmp_path, env_id):
    ppo.train(ppo.Args(preset="cpu", env_id=env_id, total_timesteps=2048, run_dir=tmp_path))
    assert max(row["losses/ratio_error"] for row in rows(tmp_path)) < 1e-4


def test_the_dynamics_loss_is_the_weighted_error_in_the_signs_of_changes():
    rng = np.random.default_rng(0)
    agent = ppo.Agent(ppo.Args(preset="smoke", dynamics_coef=1), JaxEnv(None, None, 3))
    values, age = np.float32([[[0, 5], [2, 5], [1, 9], [7, 0], [7, 1]]]), np.array([[4, 5, 6, 0, 1]])
    features, action = rng.normal(size=(1, 5, 4)).astype(np.float32), rng.integers(3, size=(1, 5))
    head = {
        name: {"kernel": rng.normal(size=shape) / 8}
        for name, shape in dict(hidden=(4, 64), gate=(3, 64), output=(64, 2)).items()
    }
    head["hidden"]["bias"], head["output"]["bias"] = rng.normal(size=64), rng.normal(size=2)
    params = {"dynamics": head, "statistics": {"changes": Moments(1.0, np.zeros(2), np.array([0.24, 0.0]))}}
    steps = SimpleNamespace(observation=Observation(None, values), age=age, action=action)

    hidden = np.maximum(features[0] @ head["hidden"]["kernel"] + head["hidden"]["bias"], 0)
    predicted = (hidden * head["gate"]["kernel"][action[0]]) @ head["output"]["kernel"] + head["output"]["bias"]
    target = np.array([[1, 0], [-1, 1], [0, 0], [0, 1]]) * [2, 10]
    loss, gradient = jax.value_and_grad(partial(dynamics_loss, agent))(params, features, steps)
    assert loss == pytest.approx(np.square(predicted[:4] - target).sum(1).mean(), rel=1e-5)
    assert not gradient["statistics"]["changes"].variance.any()
