import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fedpoint as fp
from fedpoint import streams

RELATIVE = [fp.Quantize(1), fp.Quantize(2), fp.Quantize(), fp.Quantize(13), fp.Quantize(24), fp.TopK(0.01),
            fp.TopK(0.3), fp.TopK(1), fp.RandK(0.3)]  # fmt: skip
ALL = [*RELATIVE, fp.Round(0.1), fp.Round(0.1, stochastic=True)]


def keys(count):
    return streams.keys(0, "test", 0, 0, np.arange(count))


def rows(count, size, dtype=torch.float32):
    return streams.normal(keys(count) + 1, size, torch.zeros((), dtype=torch.float64)).to(dtype)


def sent(compressor, values, contractive=False):
    return compressor.transmit(torch.tensor([values]), keys(1), contractive=contractive)[0][0].tolist()


@pytest.mark.parametrize("compressor", ALL, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_packing_gives_the_counted_bytes_and_the_same_bits(compressor, dtype):
    for size, contractive in ((1, False), (37, False), (300, True)):
        v = rows(7, size, dtype) * torch.tensor([1, 0, 1e-39, 1e7, 1e30, 1, 1], dtype=dtype)[:, None]
        v[5], v[6, -1] = v[5].sign(), math.inf
        before = v.clone()
        received, counts = compressor.transmit(v, keys(7), contractive=contractive)
        for row, key in enumerate(keys(7)):
            payload = compressor.pack(v[row], int(key), contractive=contractive)
            assert len(payload) == (counts if isinstance(counts, int) else counts[row])
            back = compressor.unpack(payload, size, int(key), contractive=contractive, like=v)
            assert_close(back, received[row], rtol=0, atol=0, equal_nan=True)
            assert row == 6 or torch.equal(back.signbit(), received[row].signbit())
        assert torch.equal(v, before)


@pytest.mark.parametrize(
    ("compressor", "expected"),
    [
        (fp.Quantize(8), 1000 + 4),
        (fp.Quantize(3), 375 + 4),
        (fp.TopK(0.01), 10 * 4 + 13),
        (fp.TopK(0.2), 200 * 4 + 125),
        (fp.RandK(0.07), 70 * 4),
        (fp.Round(0.25), 1 + 4 * 125),
        (fp.Round(5), 1),
        (fp.Round(1e-20), 1 + 4000),
    ],
)
def test_byte_counts(compressor, expected):
    assert compressor.transmit(torch.linspace(-1, 1, 1000)[None], keys(1), contractive=False)[1] == expected


def test_hand_values():
    assert sent(fp.TopK(0.5), [1.0, -3.0, 1.0, -1.0]) == [1, -3, 0, 0]
    assert sent(fp.Round(0.5), [0.2, -0.3, 1.8]) == [0, -0.5, 2]
    assert sent(fp.Quantize(3), [6.0, -0.9, 3.1], contractive=True) == [6, 0, 4]
    assert sent(fp.Quantize(1), [4.0, -1.0, 1.0, -2.0], contractive=True) == [2, -2, 2, -2]
    assert sorted(sent(fp.RandK(0.25), [1.0] * 4)) == [0, 0, 0, 4]
    assert sorted(sent(fp.RandK(0.25), [1.0] * 4, contractive=True)) == [0, 0, 0, 1]


@pytest.mark.parametrize("compressor", [each for each in ALL if not each.biased], ids=str)
def test_unbiased_ones_are(compressor):
    v = rows(1, 11, torch.float64)
    errors = compressor.transmit(v.expand(20000, -1), keys(20000), contractive=False)[0] - v
    assert (errors.mean(0).abs() <= 4 * errors.std(0) / 20000**0.5 + 1e-12).all()


@pytest.mark.parametrize("compressor", RELATIVE, ids=str)
@given(values=st.lists(st.floats(-1e3, 1e3, width=32), min_size=1, max_size=30).filter(any))
def test_the_contractive_form_loses_less_than_everything(compressor, values):
    v = torch.tensor([values], dtype=torch.float64).expand(200, -1)
    lost = (compressor.transmit(v, keys(200), contractive=True)[0] - v).square().sum(1) / v[0].square().sum()
    assert lost.max() <= 1 + 1e-15
    assert lost.mean() <= 1 - 0.99 / 30


@pytest.mark.parametrize("compressor", ALL, ids=str)
@pytest.mark.parametrize("contractive", [False, True])
def test_rows_do_not_affect_each_other_and_bad_ones_show(compressor, contractive):
    v = rows(9, 20001)
    v[0, 5], v[1, 6], v[2, 7], v[3], v[4] = math.nan, math.inf, -math.inf, 0, v[4].round()
    received, counts = compressor.transmit(v, keys(9), contractive=contractive)
    assert received.isfinite().all(1).tolist() == [False] * 3 + [True] * 6
    assert not received[3].any()
    for row in (4, 5, 8):
        alone, count = compressor.transmit(v[row, None], keys(9)[row, None], contractive=contractive)
        assert torch.equal(alone[0], received[row])
        assert count == (counts if isinstance(counts, int) else counts[row])
    assert compressor.transmit(v[:0], keys(0), contractive=contractive)[0].shape == (0, 20001)


@pytest.mark.parametrize("compressor", ALL, ids=str)
def test_a_payload_of_the_wrong_length_or_type_is_refused(compressor):
    v = rows(1, 40)[0]
    payload = compressor.pack(v, 1, contractive=False)
    for wrong in (payload[:-1], payload[:0], payload.repeat(2), payload.long(), payload[None]):
        with pytest.raises(fp.InputError, match="malformed"):
            compressor.unpack(wrong, 40, 1, contractive=False, like=v)


@pytest.mark.parametrize("compressor", [fp.Quantize(), fp.Round(0.1), fp.TopK(0.05), fp.TopK(0.5)], ids=str)
def test_levels_and_indices_out_of_range_are_refused(compressor):
    v = rows(1, 40)[0]
    with pytest.raises(fp.InputError, match="malformed"):
        compressor.unpack(
            compressor.pack(v, 1, contractive=False).fill_(255), 40, 1, contractive=False, like=v
        )


def test_only_rounding_has_moments():
    assert fp.Round(0.1).moments(4, contractive=True).bias(8) == pytest.approx(0.1)
    stochastic = fp.Round(0.1, stochastic=True).moments(4, contractive=False)
    assert stochastic.spread([2, 4]) == pytest.approx([0.1, 0.02**0.5])
    assert fp.TopK(0.5).moments(4, contractive=True) is fp.Quantize().moments(4, contractive=False) is None


def test_biased_ones_feed_back_by_default():
    assert all(each.feeds_back for each in (fp.TopK(0.1), fp.Round(1), fp.RandK(0.1, error_feedback=True)))
    assert not any(
        each.feeds_back for each in (fp.Quantize(), fp.Round(1, True), fp.TopK(1, error_feedback=False))
    )


@pytest.mark.parametrize(
    ("kind", "value", "name"),
    [(fp.Quantize, 0, "bits"), (fp.Quantize, 32, "bits"), (fp.Round, 0, "step"), (fp.TopK, 10, "fraction")],
)
def test_mistakes_are_named(kind, value, name):
    with pytest.raises(fp.InputError, match=name):
        kind(value)
