"""Mamba's selective scan along whole windows, as a fast kernel for the script's `scan_step`.

Shapes: N steps, cut into K chunks of L; E channels, S the state size.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def advance(
    state: Tensor,  # [K, S, E] h, of K sequences
    delta: Tensor,  # [K, 1, E] the step size
    drive: Tensor,  # [K, 1, E] delta times the input
    a: Tensor,  # [S, E]
    b: Tensor,  # [K, 1, S]
) -> Tensor:
    """h_t = exp(delta_t a) h_{t-1} + b_t drive_t (Gu and Dao 2023, algorithm 2), in place. The output is c_t h_t."""
    state.mul_((delta * a).exp_())
    return state.addcmul_(b.mT, drive)


def carry_over(ends: Tensor, decays: Tensor) -> Tensor:  # [K, S, E] each
    """The initial state of each of K chunks: h_{k+1} = decays_k h_k + ends_k, with h_0 = 0. Overwrites both inputs.

    `ends` are the chunks' final states when started from 0, and `decays` the products of their steps' decays.
    A parallel prefix scan (Hillis and Steele 1986), in log2(K) rounds.
    """
    reach = 1
    while reach < len(ends):
        ends[reach:] += decays[reach:] * ends[:-reach]
        decays[reach:] = decays[reach:] * decays[:-reach]
        reach *= 2
    return torch.cat([torch.zeros_like(ends[:1]), ends[:-1]])


class ChunkedScan(torch.autograd.Function):
    """The scan along one sequence that is cut into K chunks of L steps, all of which run at once: [L, K, 1, ...].

    The backward pass is written out, so that only each chunk's first state is kept. It is the same scan from the other
    end. A change to the recurrence belongs in `advance`, `backward` and the script alike; the tests compare them.
    """

    @staticmethod
    def forward(context: Any, delta: Tensor, drive: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        steps = range(len(delta))
        state = a.new_zeros(delta.shape[1], *a.shape)
        for t in steps:
            advance(state, delta[t], drive[t], a, b[t])
        state = carry_over(state, decays=(delta.sum(0) * a).exp_())
        context.save_for_backward(delta, drive, a, b, c, state.clone())
        return torch.stack([c[t] @ advance(state, delta[t], drive[t], a, b[t]) for t in steps])

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor, ...]:
        (grad_y,) = grad_outputs
        delta, drive, a, b, c, first_state = context.saved_tensors
        steps = range(len(delta))
        decays = [(delta[t] * a).exp_() for t in steps]
        states = [first_state]  # states[t] comes before step t
        for t in steps:
            states.append((decays[t] * states[t]).addcmul_(b[t].mT, drive[t]))

        grad_state = torch.zeros_like(first_state)
        for t in reversed(steps):
            grad_state.addcmul_(c[t].mT, grad_y[t]).mul_(decays[t])
        grad_state = carry_over(grad_state.flip(0), decays=(delta.sum(0) * a).exp_().flip(0)).flip(0)

        grad_delta, grad_drive, grad_b, grad_c = map(torch.empty_like, (delta, drive, b, c))
        grad_a = torch.zeros_like(first_state)
        for t in reversed(steps):
            grad_c[t] = grad_y[t] @ states[t + 1].mT
            grad_state.addcmul_(c[t].mT, grad_y[t])
            grad_drive[t] = b[t] @ grad_state
            grad_b[t] = drive[t] @ grad_state.mT
            grad_state.mul_(decays[t])
            grad_exponent = grad_state * states[t]  # with respect to delta_t a
            grad_a.addcmul_(grad_exponent, delta[t])
            grad_delta[t] = grad_exponent.mul_(a).sum(1, keepdim=True)
        return grad_delta, grad_drive, grad_a.sum(0), grad_b, grad_c


def scan_within_windows(offsets: Tensor, delta: Tensor, drive: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """All N steps are scanned as one sequence. A huge step size at a window's start decays the state to 0."""
    num_steps = len(delta)
    chunk_length = min(32, math.isqrt(num_steps))
    delta = delta.masked_fill(offsets[:, None, None] == 0, 1e30)

    def chunks(x: Tensor) -> Tensor:  # [N, 1, ...] -> [L, K, 1, ...]
        padded = functional.pad(x, (0, 0, 0, 0, 0, -num_steps % chunk_length))
        return padded.unflatten(0, (-1, chunk_length)).transpose(0, 1)

    y = ChunkedScan.apply(chunks(delta), chunks(drive), a, chunks(b), chunks(c))
    return y.transpose(0, 1).flatten(0, 1)[:num_steps]
