"""The released names of mapf_ppo_ray.py do what they did: the released script itself is the oracle."""

import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from launching import MAPF, ROOT

import mapf_ppo_ray
from common.errors import UserError
from envs.mapf import jobs
from envs.mapf.episodes import Episodes

CPU = torch.device("cpu")
SETTINGS = dict(preset="smoke", network="small", svo_hold=3, num_workers=0, num_threads=1)


@pytest.fixture(scope="module")
def released():
    module = types.ModuleType("released_mapf")
    module.__file__ = str(MAPF)
    source = zipfile.ZipFile(ROOT / "tests" / "data" / "release_3ac3909" / "scripts.zip").read(MAPF.name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
        yield module


def two_iterations(script):
    args = script.Args(**SETTINGS)
    tasks, state, metrics = [{}] * args.num_tasks, None, []
    with script.workers(args) as collect:
        for iteration in range(2):
            network = script.make_network(args)
            optimizer = torch.optim.Adam(network.parameters(), args.learning_rate)
            if state:
                script.restore(network, optimizer, state)
            rollouts, tasks = zip(*collect(script.snapshot(network, optimizer, []), tasks, iteration), strict=True)
            losses = script.update(args, network, optimizer, rollouts, iteration, lambda _: None)
            del losses["losses/explained_variance"]  # which the released script got wrong, by pooling the two heads
            metrics.append(losses | script.rollout_metrics(rollouts))
            state = script.snapshot(network, optimizer, tasks)
    return state, metrics


def one_loss(script):
    args = script.Args(**SETTINGS)
    network = script.make_network(args)
    worker = script.Worker(args)
    weights = script.snapshot(network, torch.optim.Adam(network.parameters()), [])
    rollout, saved = worker.run(weights, worker.run(weights, {}, 0, 0)[1], 1, 0)
    seen, steps = (script.rows_of(script.join([part], CPU), slice(2, 12)) for part in (rollout.seen, rollout.steps))
    weighted = steps._replace(chosen=0.5 * steps.chosen)
    loss = script.ppo_loss(args, network(seen), weighted, steps.advantage)
    return saved, steps._asdict(), loss, script.minibatch_gradient(args, network, seen, steps)


def acting(script):
    args, rng = script.Args(**SETTINGS), np.random.default_rng(0)
    network = script.make_network(args)
    episodes = Episodes(2, args.generator, args.rules, args.max_steps)
    episodes.restart(np.ones(2, bool), rng)
    steps = script.play(args, network, episodes, rng).steps
    decision = script.decide(args, network, episodes.worlds, episodes.worlds.observe(), rng)
    picked = script.pick(decision.log_probs, script.draw(decision.log_probs, rng))
    return steps._asdict(), decision._asdict(), picked, script.as_policy(args, network)(episodes.worlds, rng)


def layers(script):
    network = script.make_network(script.Args(preset="smoke"))
    generator = torch.Generator().manual_seed(0)
    planes, tokens = torch.rand(2, 9, 5, 5, generator=generator), torch.rand(2, 3, 16, generator=generator)
    among, across = network.listen.among, network.listen.across
    assert isinstance(network.listen, script.MessageAttention) and isinstance(among, script.Block)
    encoded = network.sight(planes), network.sight.with_fewer_products(planes)
    attended = across.read(tokens[:, 0], among(tokens)), among.finish(tokens, tokens)
    return encoded, attended, among.heads, network.vector.weight, script.Convolutions(5, 32)(x=planes).shape


def sizes(script):
    args = script.Args(preset="cpu", num_workers=5)
    with pytest.raises(UserError, match="GiB"):
        script.check_memory(script.Args(num_envs=100_000, num_steps=100_000, total_timesteps=10**12))
    rollouts, weights, worlds = script.memory_needs(args)
    return rollouts, weights, worlds, script.count_workers(args)


@pytest.mark.parametrize("use", [two_iterations, one_loss, acting, layers, sizes])
def test_the_old_names_give_what_the_released_script_gives(use, released):
    torch.testing.assert_close(use(mapf_ppo_ray), use(released))


def test_a_job_runs_under_its_old_names():
    args = mapf_ppo_ray.Args(preset="smoke")
    job = jobs.Job(policy="pibt", episodes=2, num_agents=1, maps=("random",))
    assert jobs.run_job(job=job, generator=args.generator, rules=args.rules, trained=None)["score"] == 1
