import numpy as np
import pytest
import torch

from fedpoint import arrays


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_large_fresh_memory_is_aligned_contiguous_and_its_own(dtype, monkeypatch):
    monkeypatch.setattr(arrays, "_WORTH_HUGE_PAGES", 0)
    like = torch.ones(1, 7, dtype=dtype).expand(3, 7)
    fresh = arrays.fresh_like(like).fill_(2)
    assert (fresh.shape, fresh.stride(), fresh.dtype, fresh.data_ptr() % 64) == ((3, 7), (7, 1), dtype, 0)
    assert (like == 1).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
def test_taken_rows_are_copies(dtype):
    table = torch.tensor([[1, 2], [3, 4], [5, 6]], dtype=dtype)
    rows = arrays.take_rows(table, np.array([2, 2, 0]))
    table.zero_()
    assert rows.tolist() == [[5, 6], [5, 6], [1, 2]] and rows.dtype == dtype
