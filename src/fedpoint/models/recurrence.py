"""GRUs, plain RNNs and recurrent cells step by step, since vmap cannot stack PyTorch's own.

On a CPU those are loops of small operations too. An LSTM has a fused kernel, which stacking does not beat.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Cell = Callable[[Tensor, Tensor, Tensor], Tensor]
"""The next state from the projected input, the projected state and the state."""


def _gated(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    sizes = [2 * state.shape[-1], state.shape[-1]]
    (input_gates, input_part), (state_gates, state_part) = (
        v.split(sizes, -1) for v in (from_input, from_state)
    )
    reset, keep = (input_gates + state_gates).sigmoid().chunk(2, -1)
    candidate = (input_part + reset * state_part).tanh()
    return candidate + keep * (state - candidate)


def _sweep(
    cell: Cell, inputs: Tensor, state: Tensor, weights: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    """One layer's states in one direction, in the order in which they arise."""
    steps, states = functional.linear(inputs, *weights[::2]).unbind(), []
    for from_input in reversed(steps) if reverse else steps:
        state = cell(from_input, functional.linear(state, *weights[1::2]), state)
        states.append(state)
    return states


def _recur(
    cell: Cell,
    inputs: Tensor,
    starts: Tensor,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor]:
    """What `torch.gru` gives for the arguments after `cell`."""
    inputs, size = inputs.transpose(0, 1) if batch_first else inputs, 4 if has_biases else 2
    ends: list[Tensor] = []
    for layer in range(layers):
        inputs, outputs = functional.dropout(inputs, dropout, training) if layer else inputs, []
        for reverse in (False, True)[: 1 + bidirectional]:
            own = weights[size * len(ends) :][:size]
            states = _sweep(cell, inputs, starts[len(ends)], own, reverse)
            ends.append(states[-1])
            outputs.append(torch.stack(states[::-1] if reverse else states))
        inputs = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return inputs.transpose(0, 1) if batch_first else inputs, torch.stack(ends)


def _layers(cell: Cell, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor] | None:
    # A packed sequence comes with its batch sizes, in place of the first states.
    return _recur(cell, *arguments) if not options and arguments[1].is_floating_point() else None


def _one_step(cell: Cell, inputs: Tensor, state: Tensor, *weights: Tensor) -> Tensor:
    return cell(functional.linear(inputs, *weights[::2]), functional.linear(state, *weights[1::2]), state)


def _lstm_step(inputs: Tensor, states: Sequence[Tensor], *weights: Tensor) -> tuple[Tensor, Tensor]:
    gates = functional.linear(inputs, *weights[::2]) + functional.linear(states[0], *weights[1::2])
    admit, keep, candidate, show = gates.chunk(4, -1)
    memory = keep.sigmoid() * states[1] + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _plain(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda from_input, from_state, _: activation(from_input + from_state)


FORMS: dict[Any, Callable[..., Any]] = {
    torch.gru: partial(_layers, _gated),
    torch.rnn_tanh: partial(_layers, _plain(torch.tanh)),
    torch.rnn_relu: partial(_layers, _plain(torch.relu)),
    torch.gru_cell: partial(_one_step, _gated),
    torch.rnn_tanh_cell: partial(_one_step, _plain(torch.tanh)),
    torch.rnn_relu_cell: partial(_one_step, _plain(torch.relu)),
    torch.lstm_cell: _lstm_step,
}
