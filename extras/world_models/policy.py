"""A trained agent for a program's own loop, as `plainrl.load_policy` returns it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.checkpoint import Checkpoint, peek_checkpoint
from envs.gym.trained_policy import Act, Inputs, TrainedPolicy
from extras.world_models.agent_parts import restore_agent
from extras.world_models.seeds import make_rng


def load_policy(script: Any, checkpoint: Checkpoint, path: Path, deterministic: bool) -> TrainedPolicy:
    # The digests cover the game's name, which `checkpoint` may withhold. It is only hashed, and never imported.
    env_id = (peek_checkpoint(path) or checkpoint).settings["env_id"]
    agent = restore_agent(script.Agent, script.Args, checkpoint, path, env_id)
    args = agent.args
    game = agent.game

    def begin(num_envs: int) -> Act:
        h, c = agent.memory.initial_state(num_envs)
        held = np.zeros((num_envs, game.action_size), np.float32)

        @torch.no_grad()
        def act(inputs: Inputs) -> np.ndarray:
            h[inputs.time == 0] = 0
            c[inputs.time == 0] = 0
            # A `Game` repeats each action itself. On the game's own screens, the action is held here.
            repeat = args.action_repeat if game.is_raw(inputs) else 1
            due = np.flatnonzero(inputs.time % repeat == 0)
            if len(due):
                frames = game.frames_of(inputs)[due]
                rngs = [inputs.rngs[index] for index in due]
                z = agent.latent(frames, rngs, sample=args.sample_latent and not deterministic)
                state = script.LstmState(h=h[due], c=c[due])
                action = agent.controller(agent.controller.weights.expand(len(due), -1), z, state)
                h[due], c[due] = agent.memory.step(z, action, state)
                held[due] = action.numpy()
            return game.entries_of(held, inputs.action_mask)

        return act

    return TrainedPolicy(game.spaces, begin, make_rng=lambda seed: make_rng(seed, "latent"))
