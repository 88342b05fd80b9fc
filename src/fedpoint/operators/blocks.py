"""The random block update: the chosen blocks take their new values and the others keep theirs."""

from torch import Tensor


def update_blocks(x: Tensor, trial: Tensor, block: Tensor, values: Tensor) -> None:
    """Set `x[trial[n], block[n]] = values[n]` in place, for `x` of shape `[trials, blocks, ...]`.

    No pair may appear twice. The cost follows the number of pairs, not the size of `x`.
    """
    if x.is_contiguous():
        x.flatten(0, 1).index_copy_(0, block.add(trial, alpha=x.shape[1]), values)
    else:
        x.index_put_((trial, block), values)
