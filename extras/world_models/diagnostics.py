"""The rows of the log, with V's and M's losses on held-out episodes, and warnings of a part that is too poor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.messages import say
from common.torch_tools import to_floats
from extras.world_models.dataset import Dataset, Episodes, device_of, to_frames, to_images
from extras.world_models.parts import first_picture
from extras.world_models.stages import UPDATES_PER_ITERATION, StagedRun, chunks
from extras.world_models.vision import shared_locally

History = Sequence[Mapping[str, Tensor]]  # the losses of each minibatch

_POOR_VISION = (
    "note: V is too poor for a good controller: it keeps only {:.0%} of what moves between two frames. "
    "The run goes on. See its reconstructions in TensorBoard, and try --vision sprite-vae, more --vision-epochs "
    "or a larger --latent-size."
)
_POOR_MEMORY = (
    "note: M is too poor for a good dream: it predicts the next z no better than by standing still. "
    "The run goes on. Try a new one with --load-vision, and more --memory-updates or --collect-episodes."
)
_FLAT_FITNESS = (
    "All candidates still score the same, so the search has nothing to follow. "
    "If the reward is sparse, start again with --load-memory, --train-in game and --epsilon 0.25."
)


def mean_losses(prefix: str, rows: History) -> dict[str, float]:
    """The mean over `rows` of each loss, tagged with `prefix` and its name."""
    if not rows:
        return {}
    return to_floats({prefix + name: torch.stack([row[name] for row in rows]).mean() for name in rows[0]})


def describe(prefix: str, values: np.ndarray) -> dict[str, float]:
    """The mean of the finite values under the tag `prefix`, with their minimum, maximum and standard deviation."""
    finite = values[np.isfinite(values)]
    if not len(finite):
        return {}
    return {
        prefix: float(finite.mean()),
        f"{prefix}_min": float(finite.min()),
        f"{prefix}_max": float(finite.max()),
        f"{prefix}_std": float(finite.std()),
    }


def vision_metrics(
    run: StagedRun, vae: Any, dataset: Dataset, history: History, iteration: int, is_last: bool
) -> dict[str, float]:
    if not history[0]:  # nothing is learned of vector observations
        return {}
    metrics = mean_losses("losses/", history)
    if is_last or iteration % 10 == 0:
        metrics |= validate_vae(run, vae, dataset)
    if is_last and metrics["held_out/motion_kept"] < 0.2:
        say(_POOR_VISION.format(max(metrics["held_out/motion_kept"], 0)))
    return metrics


@torch.no_grad()
def validate_vae(run: StagedRun, vae: Any, dataset: Dataset) -> dict[str, float]:
    """V's losses on eight frames of each held-out episode. TensorBoard also gets a few reconstructions."""
    device = device_of(vae)
    samples = []
    motion = []
    for number in range(run.args.held_out_episodes):
        episode = dataset.frames([number])
        steps = np.linspace(0, len(episode) - 1, 10, dtype=int)[1:-1]
        samples.append(episode[steps])
        motion.append(motion_errors(vae, to_images(episode[steps], device), to_images(episode[steps + 1], device)))
    frames = np.concatenate(samples)
    lost_motion, all_motion = torch.stack(motion).sum(0).tolist()

    shown = to_images(frames[:: max(len(frames) // 12, 1)][:12], device)
    mu, _ = vae.encode(shown)
    rows = [np.hstack(list(to_frames(row))) for row in (first_picture(vae, shown), vae.decode(mu))]
    run.add_picture("reconstructions", np.vstack(rows))

    losses = [vae.losses(to_images(chunk, device)) for chunk in chunks(frames, 64)]
    return mean_losses("held_out/", losses) | {"held_out/motion_kept": 1 - lost_motion / (all_motion + 1e-12)}


def motion_errors(vae: Any, images: Tensor, next_images: Tensor) -> Tensor:  # [2]
    """Squared error of the reconstructed frame difference, and of predicting none; weighted by `shared_locally`."""
    decoded, next_decoded = (vae.decode(vae.encode(each)[0]) for each in (images, next_images))
    change = first_picture(vae, next_images) - first_picture(vae, images)
    weight = shared_locally(change.abs().mean(1, keepdim=True))
    error = next_decoded - decoded - change
    return torch.stack([(weight * error**2).sum(), (weight * change**2).sum()])


def memory_metrics(memory: Any, dataset: Dataset, history: History, updates: range, is_last: bool) -> dict[str, float]:
    metrics = mean_losses("losses/", history)
    if is_last or updates.start % (10 * UPDATES_PER_ITERATION) == 0:
        metrics |= validate_mdn_rnn(memory, dataset.batch(range(memory.args.held_out_episodes)))
    if is_last and updates and metrics["held_out/gain_over_standing_still"] <= 0:
        say(_POOR_MEMORY)
    return metrics


@torch.no_grad()
def validate_mdn_rnn(memory: Any, batch: Episodes) -> dict[str, float]:
    """M's losses on the held-out episodes, beside two baselines that it should beat."""
    z = batch.latents(memory.args.sample_latent)
    valid = batch.valid.bool()
    steps = int(valid.sum())
    losses = memory.losses(z, batch, steps)

    # M itself, given the wrong actions.
    shuffled = batch.action.clone()
    shuffled[valid] = batch.action[valid][torch.randperm(steps)]
    shuffled_losses = memory.losses(z, batch._replace(action=shuffled), steps)
    losses["latent_shuffled_actions"] = shuffled_losses["latent"]

    # The persistence baseline ("standing still"): z[t+1] ~ N(z[t], variance).
    change = z[1:] - z[:-1]
    has_next_z = valid & ~batch.terminated.bool()
    variance = change[has_next_z].square().sum(0) / has_next_z.sum().clamp(min=1) + 1e-12
    standing_still = 0.5 * (2 * math.pi * math.e * variance).log()  # [Z] its mean NLL, which is the Gaussian's entropy
    losses["latent_standing_still"] = standing_still.mean()

    # Nothing beats that on a dimension that never changes, such as a goal. So only the others count.
    nll = memory(z[:-1], batch.action).nll(z[1:])[has_next_z]  # [steps, Z]
    gain = (standing_still - nll)[:, variance > 1e-6]
    losses["gain_over_standing_still"] = gain.sum() / max(gain.numel(), 1)
    return mean_losses("held_out/", [losses])


def generation_metrics(
    generation: int, sigma: np.ndarray, returns: np.ndarray, lengths: np.ndarray, fitness: np.ndarray
) -> dict[str, float]:
    if generation == 4 and np.ptp(fitness) == 0:
        say(_FLAT_FITNESS)
    metrics = {"charts/generation": generation + 1, "charts/sigma": float(sigma.mean())}
    metrics |= describe("charts/episodic_return", returns)
    metrics |= describe("charts/episodic_length", lengths)
    return metrics | describe("charts/fitness", fitness)
