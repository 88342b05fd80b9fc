"""The random block update: the chosen blocks take their new values and the others keep theirs."""

import torch
from torch import Tensor

from fedpoint.arrays import is_small
from fedpoint.streams import Indices


def update_blocks(x: Tensor, trial: Tensor | Indices, block: Tensor | Indices, values: Tensor) -> None:
    """Set `x[trial[n], block[n]] = values[n]` in place, for `x` of shape `[trials, blocks, ...]`.

    No pair may appear twice. The cost follows the number of pairs, not the size of `x`.
    """
    if not x.is_contiguous():
        x[trial, block] = values
        return
    cells = trial * x.shape[1] + block
    if not isinstance(cells, Tensor) and is_small(x) and is_small(values):
        x.numpy().reshape(-1, *x.shape[2:])[cells] = values.numpy()
    else:
        x.flatten(0, 1).index_copy_(0, torch.as_tensor(cells).to(x.device, non_blocking=True), values)
