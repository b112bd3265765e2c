"""What each game changes in a preset."""

from typing import Any

_DOOM = dict(train_in="dream", controller="zch", collect_policy="sticky", done_coef=1.0, episodes_per_task=2)
_GAME_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "carracing": {
        "cpu": dict(
            collect_policy="sticky", collect_episodes=1000, collect_steps=400, random_start=True,
            vision="vae", vision_width=8, latent_size=20, vision_epochs=3, kl_tolerance=1.2,
            memory_width=128, memory_updates=3000, reward_coef=2.0, components=64, patience=40,
            generations=100, population=48, episodes_per_candidate=3, episodes_per_task=36, sigma=0.04,
            average_decay=0.9, eval_every=10, eval_episodes=72,
        ),
    },
    "doom": {
        "paper": dict(
            _DOOM, latent_size=64, memory_width=512, memory_updates=24_400, memory_decay=0.99999, temperature=1.15,
        ),
        "cpu": dict(
            _DOOM, collect_policy="scripted", collect_noise=0.3, collect_episodes=3000,
            round_generations=80, round_episodes=600, round_updates=2000,
            vision="split-vae", latent_size=27, vision_epochs=1, vision_learning_rate=3e-3,
            bright_weight=25.0, kl_tolerance=0.0,
            memory_width=128, memory_updates=6000, done_coef=3.0, buttons=True, sample_latent=True,
            dream_starts="anywhere", dream_steps=600, dream_end="expected", controller="zh", components=64,
            generations=240, population=32, episodes_per_candidate=48, episodes_per_task=4, dreams_per_task=768,
            eval_every=40, eval_episodes=48, eval_dreams=512,
        ),
        "smoke": dict(_DOOM, reward_coef=0.0, episodes_per_task=1),
    },
    "other": {
        "paper": dict(vision="sprite-vae", done_coef=1.0, reward_coef=1.0, normalize_rewards=True),
        "cpu": dict(
            action_repeat=1, collect_policy="sticky", collect_noise=0.2, collect_episodes=2000,
            vision="sprite-vae", latent_size=16, vision_epochs=2, kl_tolerance=0.0,
            memory_width=128, memory_updates=4000, done_coef=3.0, reward_coef=3.0, normalize_rewards=True,
            dream_end="expected", components=32, round_generations=50, round_episodes=500, round_updates=2000,
            generations=150, population=32, episodes_per_candidate=8, episodes_per_task=64, sigma=0.2,
            eval_every=10, eval_episodes=128, eval_dreams=512, select_in_game=True,
        ),
        "smoke": dict(vision="sprite-vae", normalize_rewards=True),
    },
}  # fmt: skip


def game_preset(preset: str, env_id: str) -> dict[str, Any]:
    """The game "other" stands for any Gymnasium environment."""
    return _GAME_PRESETS.get(env_id, _GAME_PRESETS["other"]).get(preset, {})
