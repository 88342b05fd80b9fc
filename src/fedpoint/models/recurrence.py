"""GRUs and plain RNNs step by step, since vmap cannot stack PyTorch's own.

On a CPU those are loops of small operations too. An LSTM has a fused kernel, which stacking does not beat.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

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


_STEPWISE: dict[Any, Callable[..., Any]] = {
    torch.gru: partial(_recur, _gated),
    torch.rnn_tanh: partial(_recur, lambda from_input, from_state, _: (from_input + from_state).tanh()),
    torch.rnn_relu: partial(_recur, lambda from_input, from_state, _: (from_input + from_state).relu()),
}


class Stepwise(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A packed sequence comes with its batch sizes, in place of the first states.
        if function in _STEPWISE and not kwargs and args[1].is_floating_point():
            return _STEPWISE[function](*args)
        return function(*args, **kwargs or {})
