"""`--preset gym` learns continuous control with no other flag."""

import ppo_trxl_jax as ppo

_ALWAYS_THE_MIDDLE = -6.4


def test_it_soon_aims_far_better_than_the_best_constant(tmp_path):
    """The score is that of sampled actions, so the mean must be right and the standard deviation must have fallen."""
    args = ppo.Args(preset="gym", env_id="benchmarks.own_environment:Aim", total_timesteps=20_480, run_dir=tmp_path)
    assert args.seq_model == "transformer" and args.window_mem > 0
    assert ppo.train(args)["score"] > 0.6 * _ALWAYS_THE_MIDDLE
