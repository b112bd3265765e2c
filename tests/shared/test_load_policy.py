"""`plainrl.load_policy`: a plain loop gives what `eval` gives, alone or in a batch, wherever it is called from."""

import json
import shutil
from collections import OrderedDict
from copy import deepcopy
from functools import partial

import gymnasium
import jax
import numpy as np
import own_envs
import pytest
import toy_envs
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from launching import META, ROOT, call, succeed
from numpy.testing import assert_allclose, assert_array_equal

import es_world_models_mpi as wm
import meta_rl_amago_style as meta
import pct_acktr as pct
import plainrl
import ppo_trxl_jax as ppo
from common.checkpoint import Checkpoint, load_checkpoint, peek_checkpoint, save_checkpoint
from common.errors import UserError
from envs.gym.spaces import Spaces
from envs.lake.lakes import NEW_ATTEMPT
from envs.meta import scoring
from envs.pixels.game_pool import closing_games
from envs.pixels.games import make_game
from envs.trial_rows import ACTION, REWARD
from extras.meta_rl.evaluation import as_policy
from extras.world_models.agent_parts import restore_agent
from extras.world_models.seeds import episode_seeds
from plainrl.new import NewArgs, new

PRETRAINED = ROOT / "pretrained"


def with_random_weights(folder, method):
    """An untrained policy hardly depends on its inputs, so that a wrong one would not show."""
    checkpoint, rng = load_checkpoint(folder, method), np.random.default_rng(0)
    matrices = {name: x for name, x in checkpoint.tensors.items() if x.ndim > 1 and "statistics" not in name}
    tensors = checkpoint.tensors | {name: np.float32(rng.normal(size=x.shape)) for name, x in matrices.items()}
    save_checkpoint(folder / "random.safetensors", checkpoint._replace(tensors=tensors))
    return folder / "random.safetensors"


def play(policy, env, seed):
    observation, info = env.reset(seed=seed)
    policy.reset()
    actions, rewards, done = [], [], False
    while not done:
        reward = rewards[-1] if rewards else None
        actions.append(policy.act(observation, reward, action_mask=info.get("action_mask")))
        assert env.action_space.contains(actions[-1])
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        rewards.append(reward)
        done = terminated or truncated
    return actions, sum(rewards)


def evaluate_and_note(monkeypatch, kind, evaluate):
    """The score, and the seed and actions of each episode that `eval` played to its end."""
    episodes, reset, step = {}, kind.reset, kind.step

    def noting_reset(self, *, seed=None, options=None):
        self.noted = seed, []
        return reset(self, seed=seed)

    def noting_step(self, action):
        seed, actions = self.noted
        actions.append(action)
        result = step(self, action)
        if result[2] and seed:  # 0 is the seed of the check before the start
            episodes[seed] = actions
        return result

    with monkeypatch.context() as patch:
        patch.setattr(kind, "reset", noting_reset)
        patch.setattr(kind, "step", noting_step)
        return evaluate()["score"], episodes


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (own_envs.Recall, dict(env_kwargs={"length": 7}, window_mem=4, num_layers=2)),
        (own_envs.Steer, dict(seq_model="rnn")),
    ],
)
def test_a_plain_loop_repeats_ppos_eval_without_the_environment(kind, flags, tmp_path, monkeypatch):
    small = dict(num_envs=2, num_minibatches=1, num_steps=4, window_grad=4, width=8, update_epochs=1, total_timesteps=8)
    env_id = f"own_envs:{kind.__name__}"
    ppo.train(ppo.Args(preset="gym", env_id=env_id, previous_action_reward=True, run_dir=tmp_path, **small, **flags))
    path = with_random_weights(tmp_path, "ppo_trxl")
    args = ppo.EvalArgs(checkpoint=path, policy="greedy", episodes=32, num_workers=0)
    score, episodes = evaluate_and_note(monkeypatch, kind, lambda: ppo.evaluate(args))
    episodes = dict(list(episodes.items())[:32])  # all are equally long

    monkeypatch.delattr(own_envs, kind.__name__)
    policy, env = plainrl.load_policy(path, deterministic=True), kind(**flags.get("env_kwargs", {}))
    actions, returns = zip(*(play(policy, env, seed) for seed in episodes), strict=True)
    assert len(np.unique(np.reshape(actions, (32, -1)), axis=0)) > 2
    assert_allclose(actions, list(episodes.values()), atol=5e-3)  # a batch rounds otherwise, and weights are large
    assert np.mean(returns) == pytest.approx(score, rel=1e-4)


def test_a_jax_environments_bits_are_packed_as_in_training(tmp_path):
    ppo.train(ppo.Args(preset="smoke", env_id="toy_envs:noise", total_timesteps=128, run_dir=tmp_path))
    path, env = with_random_weights(tmp_path, "ppo_trxl"), toy_envs.noise()
    observations = jax.vmap(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(0), (5, 8)))[0]  # [B, T, 12]
    checkpoint = load_checkpoint(path, "ppo_trxl")
    args = ppo.Args.from_settings(checkpoint.settings)
    agent = ppo.Agent(args, ppo.make_env(args))
    network = agent.bind({"params": ppo.extras.load_params(checkpoint, partial(ppo.init_params, agent))})
    packed = ppo.Observation(np.packbits(observations[..., :11] != 0, axis=-1), observations[..., 11:])
    features = network.unroll(packed, [np.zeros((5, 16, 16))] * 2, np.tile(range(8), (5, 1)))
    learning_pass = network.heads(features, None)

    policy = plainrl.load_policy(path, deterministic=True)
    actions = np.transpose([policy.act(observations[:, t]) for t in range(8)])
    assert len(np.unique(actions)) > 1
    assert_array_equal(actions, learning_pass[0].mode())

    policy = plainrl.load_policy(path)
    policy.reset(seed=0)
    shares = np.bincount(policy.act(np.tile(observations[0, 0], (2000, 1))), minlength=3) / 2000
    assert_allclose(shares, np.exp(learning_pass[0].log_probs[0, 0]), atol=0.04)


@pytest.fixture(scope="module")
def lake_trials():
    checkpoint = load_checkpoint(PRETRAINED / "meta_rl_lake.safetensors", "meta_rl")
    args = meta.Args.from_settings(checkpoint.settings)
    agent = meta.make_agent(args, args.task.shape(), checkpoint.tensors)
    policy = as_policy(partial(meta.RolloutPolicy, agent), args.task.shape(), sample=False)
    return scoring.play(args.task, policy, count=4, seed=0)


def test_the_bundled_meta_learner_repeats_its_eval_and_keeps_its_memory_between_attempts(lake_trials):
    policy = plainrl.load_policy(PRETRAINED / "meta_rl_lake.safetensors", deterministic=True)

    def actions(trial, keep_memory):
        policy.reset()
        for row in trial[:-1]:
            if row[NEW_ATTEMPT]:
                policy.reset(keep_memory=keep_memory)
            yield policy.act(row[:REWARD], reward=row[REWARD])

    for trial in lake_trials:
        assert list(actions(trial, keep_memory=True)) == trial[1:, ACTION].tolist()
    assert any(list(actions(trial, keep_memory=False)) != trial[1:, ACTION].tolist() for trial in lake_trials)


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walker")
    flags = "--preset smoke --env-id own_envs:Walk-v0 --previous-observation --max-seq-len 6 --epochs 1 --num-threads 1"
    assert call(META, *flags.split(), "--run-dir", folder) == 0
    return with_random_weights(folder, "meta_rl")


def test_a_plain_loop_repeats_meta_rls_eval_in_a_gymnasium_environment(walker):
    score = meta.evaluate(meta.EvalArgs(checkpoint=walker, sample=False, episodes=6))["score"]
    policy, env = plainrl.load_policy(walker, deterministic=True), gymnasium.make("Walk-v0")
    actions, returns = zip(
        *(play(policy, env, int(seed) % 2**31) for seed in scoring._seeds(6, 0, scoring._TEST)), strict=True
    )
    assert set(np.concatenate(actions)) == {3, 4} and np.mean(returns) == pytest.approx(score, rel=1e-5)


@given(st.integers(0, 99), st.booleans())
def test_a_batch_with_a_reset_for_each_acts_as_single_policies_do(walker, seed, as_floats):
    rng = np.random.default_rng(seed)
    batch, *singles = (plainrl.load_policy(walker) for _ in range(3))
    for step in range(12):
        done = rng.random(2) < 0.2 if step else np.ones(2, bool)
        batch.reset(np.float32(done) if as_floats else done, seed=10 * step)
        for index in np.flatnonzero(done):
            singles[index].reset(seed=10 * step + index)
        observations, rewards = rng.normal(size=(2, 2)), rng.normal(size=2)
        alone = [single.act(*inputs) for single, *inputs in zip(singles, observations, rewards, strict=True)]
        assert batch.act(observations, rewards).tolist() == alone


def test_a_mask_is_obeyed_and_wrong_calls_are_named_and_change_nothing(walker):
    policy, twin, see = plainrl.load_policy(walker), plainrl.load_policy(walker), np.zeros((40, 2))
    for each in (policy, twin):
        each.reset(seed=0)
        assert each.act(see, action_mask=np.tile(np.eye(2), (20, 1))).tolist() == [3, 4] * 20
    rewards = np.zeros(40)
    for wrong, words in [
        (lambda: policy.act(see), "reward=reward"),
        (lambda: policy.act(see, rewards + np.nan), "40 finite"),
        (lambda: policy.act(see + np.nan, rewards), "not a finite"),
        (lambda: policy.act(see[:, :1], rewards), "shape"),
        (lambda: policy.act(see[:3], rewards[:3]), "3 environments, not 40"),
        (lambda: policy.act(see, rewards, action_mask=see), "allows no action"),
        (lambda: policy.act(see, rewards, action_mask=[1, 1]), "one row for each"),
        (lambda: policy.reset([True]), "40 booleans"),
        (lambda: policy.reset(np.zeros(40, int)), "40 booleans"),
        (lambda: deepcopy(policy), "call load_policy again"),
        (lambda: plainrl.load_policy(walker, bin_size=(1, 1, 1)), "only a packing"),
        (lambda: plainrl.load_policy(walker.parent / "config.json"), "not a safetensors"),
        (lambda: plainrl.load_policy(walker, script=ROOT / "pct_acktr.py"), "no script of the method meta_rl"),
    ]:
        with pytest.raises(UserError, match=words):
            wrong()
    assert_array_equal(policy.act(see, rewards), twin.act(see, rewards))
    policy.reset()
    assert policy.act(see[0]) in (3, 4)


def test_the_car_policy_drives_gymnasiums_own_environment_as_in_eval():
    path = PRETRAINED / "world_models_car.safetensors"
    agent, seeds = restore_agent(wm.Agent, wm.Args, load_checkpoint(path, "world_models"), path), np.array([5])
    with closing_games(), wm.torch.no_grad():
        games, frames = wm.start_episodes(agent.args, seeds, max_steps=80, reference=True)
        wanted = list(wm.rollout(agent, agent.controller.weights[None], games, frames, seeds))

    policy, env = plainrl.load_policy(path), gymnasium.make("CarRacing-v3", max_episode_steps=80)
    actions, total = play(policy, env, seed=5)
    assert_allclose(actions, np.repeat([step.action[0] for step in wanted], 4, axis=0), atol=1e-4)
    assert total == pytest.approx(sum(step.reward[0] for step in wanted)) and total > 0


def test_the_doom_policy_samples_z_as_eval_does():
    path = PRETRAINED / "world_models_doom.safetensors"
    wanted = wm.evaluate(wm.EvalArgs(checkpoint=path, episodes=1, num_workers=1))["score"]
    (seed,), policy, total, done = episode_seeds(0, "test", 1), plainrl.load_policy(path), 0, False
    with make_game("doom", action_repeat=4) as game:
        frame = game.reset(seed)
        policy.reset(seed=seed)
        while not done:
            frame, reward, terminated, truncated = game.step(policy.act(frame))
            total, done = total + reward, terminated or truncated
    assert total == wanted


def test_a_packing_checkpoint_gives_a_packer():
    packer = plainrl.load_policy(PRETRAINED / "pct_discrete2.safetensors")
    assert isinstance(packer, pct.Packer) and packer.place((5, 5, 10)) and packer.utilisation == 0.25
    assert plainrl.load_policy(PRETRAINED / "pct_cargo.safetensors", bin_size=(4, 4, 4)).place((5, 5, 5)) is None
    with pytest.raises(UserError, match="give bin_size"):
        plainrl.load_policy(PRETRAINED / "pct_cargo.safetensors")


def test_it_leaves_the_callers_modules_threads_and_generators_alone(tmp_path):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs" / "__init__.py").write_text("owner = 'user'")
    (tmp_path / "common.py").write_text("owner = 'user'")
    (tmp_path / "extras.py").write_text("owner = 'user'")
    shutil.copytree(ROOT / "tests" / "data" / "format_1" / "ppo_trxl_jax", tmp_path / "ppo")
    shutil.copy(ROOT / "tests" / "data" / "runs_3955285" / "ppo_trxl" / "scaled_policy.safetensors", tmp_path)
    (tmp_path / "program.py").write_text(f"""
import sys
sys.path.append({str(ROOT)!r})
for absent in ("ray", "mpi4py", "Box2D", "vizdoom", "pygame", "craftax"):
    sys.modules[absent] = None
import ctypes, jax, numpy as np, torch, common, plainrl
ctypes.CDLL.mallopt = None
torch.set_num_threads(3)
before = list(sys.path), dict(jax.config.values), torch.get_rng_state().tolist()
for name, observation in [
    ("pretrained/meta_rl_lake.safetensors", np.zeros(4)),
    ("pretrained/world_models_car.safetensors", np.zeros((96, 96, 3), np.uint8)),
    ("pretrained/world_models_doom.safetensors", np.zeros((120, 160, 3), np.uint8)),
    ("scaled_policy.safetensors", np.zeros(8268)),
    ("pretrained/ppo_trxl_tiles.safetensors", np.zeros(8268)),
    ("ppo", np.zeros(3)),
]:
    policy = plainrl.load_policy(name)
    assert policy.action_space.contains(policy.act(observation))
assert before == (sys.path, jax.config.values, torch.get_rng_state().tolist())
import envs, extras
print(torch.get_num_threads(), envs.owner, extras.owner, sys.modules["common"].owner)
""")
    assert succeed(tmp_path / "program.py", cwd=tmp_path).split() == ["3", "user", "user", "user"]


def test_a_copys_checkpoint_loads_through_that_copy_and_a_strangers_code_is_not_run(tmp_path, monkeypatch):
    copy, run = tmp_path / "my_idea.py", tmp_path / "run"
    new(NewArgs("meta_rl_amago_style", copy))
    assert copy.read_text().count("probabilities.argmax(") == 1
    copy.write_text(copy.read_text().replace("probabilities.argmax(", "probabilities.argmin("))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    succeed(copy, "--preset", "smoke", "--epochs", 1, "--run-dir", run, cwd=tmp_path)

    def action(**options):
        return plainrl.load_policy(run, deterministic=True, **options).act(np.ones(4))

    wanted = action(script=copy)
    assert wanted != action(script=META)
    assert action() == wanted  # through the user's cache
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.chdir(tmp_path)  # where the copy lies, and so might a stranger's
    with pytest.raises(UserError, match=r"trained by a my_idea\.py.*If you trust the run"):
        action()


ARRAY_SPACES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiBinary, st.sampled_from([3, [2, 2]])),
    st.just(spaces.MultiDiscrete([[2, 3], [4, 1]], np.int8, start=[[0, -1], [2, 0]])),
    st.builds(spaces.Box, st.sampled_from([-np.inf, -0.1]), st.just(0.3), st.sampled_from([(), (2,), (3, 5, 5)])),
    st.builds(spaces.Box, st.just(0), st.just(1), st.just((16, 16)), st.sampled_from([np.uint8, np.int64, np.bool_])),
)
NESTED_SPACES = st.recursive(
    ARRAY_SPACES,
    lambda inner: st.lists(inner, min_size=1, max_size=3).flatmap(
        lambda parts: st.sampled_from(
            [spaces.Tuple(parts), spaces.Dict(OrderedDict(zip(["z", 3, "a"], parts, strict=False)))]
        )
    ),
    max_leaves=5,
)


@given(NESTED_SPACES, ARRAY_SPACES)
def test_saved_spaces_read_a_vector_environments_observations_as_gymnasium_flattens_them(observed, acted):
    saved = json.dumps(Spaces(observed, acted, pictures=False, sort_keys=False).to_json(), allow_nan=False)
    loaded = Spaces.saved_in(Checkpoint("", {}, {"spaces": json.loads(saved)}, {}))
    assert loaded.action_space.shape == acted.shape
    assert loaded.action_space == acted or isinstance(acted, spaces.MultiBinary)

    observed.seed(0)
    samples, utils = [observed.sample() for _ in range(3)], gymnasium.vector.utils
    batch = utils.concatenate(observed, samples, utils.create_empty_array(observed, 3))
    assert (loaded.observations.batch_size(samples[0]), loaded.observations.batch_size(batch)) == (None, 3)
    for row, sample in enumerate(samples):
        assert_array_equal(loaded.observations.encode(batch, row)[0], np.float32(spaces.flatten(observed, sample)))


@pytest.mark.parametrize("path", sorted(PRETRAINED.glob("*.safetensors")), ids=lambda path: path.stem)
def test_a_bundled_policy_is_tied_to_no_version_of_its_script(path):
    """Otherwise, after any edit of the script, loading it would warn of another version, or import a cached one."""
    header = peek_checkpoint(path)
    assert not header.progress.get("script")
    assert load_checkpoint(path, header.method).tensors
