"""A drop-in nn.GRU that learns faster on a CPU, and the packing of sequences that lie end to end."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence


class FastGRU(nn.GRU):
    """nn.GRU, with all its options, weights and results.

    On a CPU, autograd records a dozen small operations for each time step of nn.GRU. Where `GruLayerScan` computes the
    same thing, it runs in their place; it has no second derivative. Every other call goes to nn.GRU's own code.
    """

    def forward(self, input: Any, hx: Tensor | None = None) -> Any:  # type: ignore[override]
        if not self._scan_applies(input, hx):
            return super().forward(input, hx)
        self.check_input(input.data, input.batch_sizes)
        batch_sizes = input.batch_sizes.tolist()
        last_rows = _last_rows(input)
        x = input.data
        final_states = []
        for layer, (input_weight, hidden_weight, input_bias, hidden_bias) in enumerate(self.all_weights):
            if layer > 0:
                x = functional.dropout(x, self.dropout, self.training)
            input_gates = functional.linear(x, input_weight, input_bias)
            x = GruLayerScan.apply(input_gates, hidden_weight, hidden_bias, batch_sizes)
            final_states.append(x.index_select(0, last_rows))
        return input._replace(data=x), torch.stack(final_states)

    def _scan_applies(self, input: Any, hx: Tensor | None) -> bool:
        learning_on_cpu = torch.is_grad_enabled() and input.data.is_cpu and not torch.is_autocast_enabled("cpu")
        plain_layers = self.bias and not self.bidirectional
        return isinstance(input, PackedSequence) and hx is None and learning_on_cpu and plain_layers


def _last_rows(packed: PackedSequence) -> Tensor:
    """Where each sequence's last step lies in the packed data, in the caller's order of sequences."""
    sizes = packed.batch_sizes
    sequences = torch.arange(int(sizes[0]))
    lengths = (sizes[:, None] > sequences).sum(0)
    rows = (sizes.cumsum(0) - sizes)[lengths - 1] + sequences
    return rows if packed.unsorted_indices is None else rows[packed.unsorted_indices]


class GruLayerScan(torch.autograd.Function):
    """One GRU layer from a zero state: the input's share of the gates [N, 3 D] to the hidden states [N, D].

    The N rows are packed: `batch_sizes[t]` of them belong to time t.
    """

    @staticmethod
    def forward(context: Any, input_gates: Tensor, weight: Tensor, bias: Tensor, batch_sizes: list[int]) -> Tensor:
        width = weight.shape[1]
        transposed = weight.T.contiguous()
        gates = input_gates.new_empty(input_gates.shape)  # reset, update, and the state's share of the candidate
        candidates = input_gates.new_empty(len(input_gates), width)
        states = torch.empty_like(candidates)
        columns = states, candidates, gates, *gates.chunk(3, 1), *input_gates.chunk(3, 1)
        time_steps = zip(*(column.split(batch_sizes) for column in columns), strict=True)
        previous = states.new_zeros(batch_sizes[0], width)
        previous_states = []
        for size, time_step in zip(batch_sizes, time_steps, strict=True):
            state, candidate, all_gates, reset, update, recurrent, x_reset, x_update, x_candidate = time_step
            previous = previous[:size]
            previous_states.append(previous)
            torch.addmm(bias, previous, transposed, out=all_gates)
            reset.add_(x_reset).sigmoid_()
            update.add_(x_update).sigmoid_()
            torch.addcmul(x_candidate, reset, recurrent, out=candidate).tanh_()
            previous = torch.lerp(candidate, previous, update, out=state)
        context.save_for_backward(weight, gates, candidates, torch.cat(previous_states))
        context.batch_sizes = batch_sizes
        return states

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        weight, gates, candidates, previous = context.saved_tensors
        sizes = context.batch_sizes
        reset, update, recurrent = gates.chunk(3, 1)

        # The slopes of a state by each gate before its activation do not depend on later steps.
        by_candidate = (1 - candidates.square()).mul_(1 - update)
        by_recurrent = by_candidate * reset
        by_update = (previous - candidates).mul_(update).mul_(1 - update)
        by_reset = (1 - reset).mul_(recurrent).mul_(by_recurrent)
        grad_gates = torch.stack([by_reset, by_update, by_recurrent], 1)  # [N, 3, D]

        grad_states = grad_output.clone(memory_format=torch.contiguous_format)
        grad_state_at = grad_states.split(sizes)
        grad_gates_at = grad_gates.split(sizes)
        update_at = update.split(sizes)
        for t in reversed(range(len(sizes))):
            grad_now = grad_gates_at[t].mul_(grad_state_at[t][:, None]).flatten(1)
            if t > 0:
                grad_previous = grad_state_at[t - 1][: sizes[t]]
                grad_previous.addcmul_(grad_state_at[t], update_at[t]).addmm_(grad_now, weight)

        grad_weight = grad_gates.flatten(1).T @ previous
        grad_bias = grad_gates.flatten(1).sum(0)
        grad_gates[:, 2] = by_candidate.mul_(grad_states)  # the input's share does not pass the reset gate
        return grad_gates.flatten(1), grad_weight, grad_bias, None


class Packing:
    """Turns sequences that lie end to end into the PackedSequence of torch's recurrent layers, and back."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        sizes = torch.tensor(lengths)
        padded_rows = (sizes.cumsum(0) - sizes)[:, None] + torch.arange(max(lengths))
        self._rows = pack_padded_sequence(padded_rows.to(device), sizes, batch_first=True, enforce_sorted=False)

    def pack(self, rows: Tensor) -> PackedSequence:
        return self._rows._replace(data=rows.index_select(0, self._rows.data))

    def unpack(self, packed: PackedSequence) -> Tensor:
        return packed.data.index_select(0, self._rows.data.argsort())
