"""Keeps the V, M and C of a World Models agent together when they are saved, and loaded from other runs.

A finished part has a row in `agent.digests`: a digest of itself and of the parts that it was built on.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.checkpoint import Checkpoint, Tensors, named, weights_to_load
from common.errors import UserError, require
from common.messages import say
from common.run import starting_weights
from common.torch_tools import restore, seeded
from envs.gym.spaces import Spaces
from envs.pixels.gym_game import SavedSpec

PARTS = ("vision", "memory", "controller")
_SHAPED_BY = {
    "vision": "--env-id, --vision, --vision-width and --latent-size",
    "memory": "--env-id, --memory-width, --mixtures, --done-coef, --reward-coef and --dream-starts",
    "controller": "--controller and --components",
}


def compute_digest(agent: Any, part: str) -> Tensor:
    args = agent.args
    timing = True if part == "vision" else (args.action_repeat, args.buttons)  # V does not depend on these
    digest = hashlib.sha256(f"{agent.game.env_id} {timing}".encode())
    for name in PARTS[: PARTS.index(part) + 1]:
        for tensor in agent.get_submodule(name).state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
    if part == "controller" and not args.components:
        digest.update(bytes(4 * args.input_size))  # in place of the centre of its inputs
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


def mark_finished(agent: Any, part: str) -> None:
    agent.digests[PARTS.index(part)] = compute_digest(agent, part)


def digest_of(agent: Any, part: str) -> str:
    """The digest that the part had when it was last marked as finished."""
    return agent.digests[PARTS.index(part)].cpu().numpy().tobytes().hex()


def load_part(agent: Any, part: str, tensors: Tensors, source: object) -> None:
    """Take one finished part from another agent's `tensors`. Its earlier parts must be the ones that `agent` holds."""
    module = agent.get_submodule(part)
    weights = {f"{part}/{name}": array for name, array in named(tensors, f"{part}.").items()}
    advice = f"the {part} in {source} has other sizes: give the {_SHAPED_BY[part]} of the run that made it"
    restore(weights, advice, **{part: module})
    has_nan = any(np.isnan(array).any() for array in weights.values())
    require(not has_nan, f"the {part} in {source} has weights that are NaN: use another checkpoint")
    index = PARTS.index(part)
    saved_digest = tensors["digests"][index]
    require(saved_digest.any(), f"the {part} in {source} is unfinished: continue its run with --resume")
    mark_finished(agent, part)
    require(
        np.array_equal(agent.digests[index].numpy(), saved_digest),
        f"the {part} in {source} was made for another game, V, M, --action-repeat or --buttons: use one run's",
    )


def load_pretrained_parts(agent: Any) -> None:
    """Apply --load-vision, --load-memory and --load-model, unless the run resumes from a checkpoint of its own."""
    args = agent.args
    memory = args.load_memory or args.load_model
    for part, source in zip(PARTS, (args.load_vision or memory, memory, args.load_model), strict=True):
        tensors = starting_weights(args, source)
        if tensors and args.load_partly:
            _load_what_fits(agent, part, named(tensors, f"params/{part}."))
        elif tensors:
            load_part(agent, part, named(tensors, "params/"), source)


def _load_what_fits(agent: Any, part: str, saved: Tensors) -> None:
    """One part may have no weights that fit, as C has none if M is wider."""
    weights = agent.get_submodule(part).state_dict()
    try:
        for name, array in weights_to_load(saved, weights, f"so the {part} starts anew").items():
            weights[name].copy_(torch.tensor(array))
    except UserError as error:
        say(f"note: {error}")


def restore_agent(agent_type: Any, args_type: Any, checkpoint: Checkpoint, source: object, env_id: str = "") -> Any:
    """A checkpoint's best agent. With saved spaces it makes no game, and `env_id` may replace the settings' name."""
    args = args_type.from_settings(checkpoint.settings)
    spaces = Spaces.saved_in(checkpoint)
    game = SavedSpec(env_id or args.env_id, spaces, args.render_frames) if spaces else args.game
    with seeded(0):  # which leaves the caller's generator alone
        agent = agent_type(args, game)
    for part in PARTS:
        load_part(agent, part, named(checkpoint.tensors, "params/"), source)
    restore(checkpoint.tensors, params=agent)  # with any layer that a copy has beside V, M and C
    return agent
