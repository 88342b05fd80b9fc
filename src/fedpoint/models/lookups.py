"""Embeddings in forms that stack, and whose gradient is no larger than what was looked up."""

from typing import Any

import torch
from torch import Tensor

ROWS_PER_LOOKUP = 8
"""With this many times more rows than a batch looks up, a table's whole gradient is mostly wasted."""
_IN_NO_TABLE = -(2**62)


def _gathered(ids: Tensor, table: Tensor) -> Tensor:
    index = ids.reshape(-1, 1).long().expand(-1, table.shape[1])
    return table.gather(0, index).view(*ids.shape, table.shape[1])


def embedding(
    ids: Tensor, table: Tensor, padding_idx: int | None, max_norm: float | None, **options: Any
) -> Tensor | None:
    """vmap joins the lanes' tables into one. A wrong id would reach into another lane's, and `padding_idx`
    would hold only the first lane's row."""
    memory, by_frequency = torch.func.debug_unwrap(table), options["scale_grad_by_freq"]
    stacked = memory is not table
    if max_norm is not None or ids.is_floating_point() or not (stacked or memory.requires_grad):
        return None
    if table.is_cpu and len(table) >= ROWS_PER_LOOKUP * ids.numel() and not by_frequency:
        output = _gathered(ids, table)
    elif stacked:
        checked = ids.long().where(ids.clamp(0, len(table) - 1) == ids, _IN_NO_TABLE)
        output = torch.embedding(table, checked, -1, by_frequency)
    else:
        return None
    if padding_idx is None:
        return output
    return torch.where(ids.unsqueeze(-1) == padding_idx % len(table), output.detach(), output)


def embedding_bag(ids: Tensor, table: Tensor, mode: str, **options: Any) -> Tensor | None:
    """For bags of one length, which PyTorch's own cannot stack."""
    unusual = ("offsets", "max_norm", "per_sample_weights", "padding_idx")
    if ids.ndim != 2 or not ids.shape[1] or mode not in ("sum", "mean") or options["scale_grad_by_freq"]:
        return None
    if any(options[name] is not None for name in unusual):
        return None
    rows = embedding(ids, table, None, None, scale_grad_by_freq=False)
    rows = torch.embedding(table, ids) if rows is None else rows
    return rows.sum(1) if mode == "sum" else rows.mean(1)
