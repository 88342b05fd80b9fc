import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize

import fedpoint as fp
from fedpoint import operators as ops

SHAPE = (3, 2)


def leaf(kind, seed):
    generator = np.random.default_rng(seed)
    matrix, offset = generator.normal(size=(6, 6)), generator.normal(size=SHAPE)
    gram = torch.tensor(matrix @ matrix.T)
    low, high = np.linalg.eigvalsh(gram)[[0, -1]]
    rotation = np.linalg.qr(matrix)[0]
    return [
        lambda: ops.affine(matrix / np.linalg.norm(matrix, 2) * generator.choice([0.5, 1, 1.5]), offset),
        lambda: ops.affine(0.7 * np.eye(6) + 0.3 * rotation),
        lambda: ops.affine(generator.uniform(-1.2, 1.2), offset),
        lambda: ops.gradient_step(
            lambda x: (x.flatten(1) @ gram).view_as(x),
            generator.uniform(0.1, 2.5) / high,
            smoothness=high,
            strong_convexity=low,
            batched=True,
        ),
        lambda: ops.prox_quadratic(gram, offset, 0.5),
        lambda: ops.prox_l1(np.abs(offset)),
        lambda: ops.project_box(-1, np.abs(offset)),
        lambda: ops.project_ball(1.5, offset, per_block=seed % 2 == 0),
        ops.project_consensus,
    ][kind]()


TREES = st.recursive(
    st.builds(leaf, st.integers(0, 8), st.integers(0, 99)),
    lambda parts: (
        st.builds(ops.compose, parts, parts)
        | st.builds(ops.relax, parts, st.floats(0.1, 2.5))
        | st.builds(
            lambda a, b, share: ops.combine([a, b], [share, 1 - share]), parts, parts, st.floats(0, 1)
        )
        | st.builds(ops.douglas_rachford, parts, parts, st.floats(0.1, 2))
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(TREES)
def test_derived_constants_hold(operator):
    generator = np.random.default_rng(0)
    x = torch.tensor(generator.normal(size=(500, *SHAPE)) * generator.lognormal(size=(500, 1, 1)))
    change = torch.tensor(generator.normal(size=x.shape) * (generator.random((500, 3, 1)) < 0.6))
    moved, slack = operator.batched(x + change) - operator.batched(x), 1e-9

    def length(v):
        return v.flatten(1).norm(dim=1)

    assert (length(moved) <= operator.lipschitz * length(change) + slack).all()
    if (alpha := operator.averaged) is not None:
        assert (length(moved - (1 - alpha) * change) <= alpha * length(change) + slack).all()
    if (gains := operator.gain_matrix(3)) is not None:
        assert (moved.norm(dim=2) <= change.norm(dim=2) @ torch.tensor(gains).T + slack).all()


def test_hand_constants():
    step = ops.gradient_step(torch.sin, 0.25, smoothness=4, strong_convexity=1)
    assert (step.lipschitz, step.averaged) == (0.75, 0.5)
    assert ops.forward_backward(step, ops.prox_l1(1)).averaged == pytest.approx(2 / 3)
    assert ops.douglas_rachford(ops.prox_l1(1), ops.project_consensus()).averaged == 0.5
    assert (ops.relax(step, 0.5).lipschitz, ops.relax(step, 0.5).averaged) == (0.875, 0.25)
    assert ops.combine([step, ops.affine(-1)]).averaged == 0.75
    assert ops.relax(ops.affine(1.5), 0.1).averaged is None
    assert ops.combine([ops.prox_l1(1)] * 49).lipschitz == 1
    assert ops.relax(ops.prox_l1(1), 0.3).lipschitz == 1
    assert ops.gradient_step(torch.sin, 1, smoothness=3).averaged is None


def test_affine_constants():
    turn = ops.affine(0.05 * np.eye(2) + 0.95 * np.array([[-0.6, -0.8], [0.8, -0.6]]))
    assert turn.averaged == pytest.approx(0.95)
    assert_allclose(turn.gain_matrix(2), [[0.52, 0.76], [0.76, 0.52]])
    mean = ops.affine(np.full((7, 7), 1 / 7))
    assert (mean.lipschitz, mean.averaged) == (1, pytest.approx(0.5))
    assert ops.affine([[0, -1], [1, 0]]).averaged is None


def test_unknown_constants_stay_unknown():
    mystery = ops.Operator(torch.sin)
    for made in (mystery @ ops.prox_l1(1), ops.relax(mystery, 0.5), ops.combine([mystery, ops.affine(0.5)])):
        assert made.lipschitz is made.averaged is made.gain_matrix(2) is None


def test_hand_values():
    assert ops.prox_l1(1)([-3, 0.5, 2]).tolist() == [-2, 0, 1]
    assert ops.project_box(0, [1, 5])([2, -1]).tolist() == [1, 0]
    assert ops.project_ball(5)([6, 8]).tolist() == [3, 4]
    assert ops.project_ball(5, per_block=True)([6, 0]).tolist() == [5, 0]
    assert ops.project_consensus()([[1, 2], [3, 6]]).tolist() == [[2, 4], [2, 4]]
    assert ops.affine([[0, 2], [1, 0]], [10, 20])([[1], [2]]).tolist() == [[14], [21]]
    assert (ops.affine(2) @ ops.affine(1, 1))([1]).tolist() == [4]


def test_both_splittings_solve_nonnegative_least_squares():
    generator = np.random.default_rng(0)
    a, b = torch.tensor(generator.normal(size=(20, 6))), torch.tensor(generator.normal(size=20))
    expected = optimize.nnls(a, b)[0]
    assert 0 < np.count_nonzero(expected) < 6
    positive = ops.project_box(low=0)
    step = ops.gradient_step(lambda x: a.T @ (a @ x - b), smoothness=np.linalg.norm(a, 2) ** 2)
    found = fp.iterate(ops.forward_backward(step, positive), np.zeros(6), steps=200).x[0]
    assert_allclose(found, expected, atol=1e-10)
    splitting = ops.douglas_rachford(positive, ops.prox_quadratic(a.T @ a, a.T @ b, 0.05))
    assert_allclose(positive(fp.iterate(splitting, np.zeros(6), steps=200).x[0]), expected, atol=1e-10)


def by_autograd(x):
    return torch.autograd.grad(x.requires_grad_().square().sum() / 4, x)[0]


@pytest.mark.parametrize(
    "halve",
    [
        lambda x: x / 2,
        lambda x: x.div_(2),
        lambda x: x.numpy() / 2,
        lambda x: x / 2 if x.sum() else x,
        by_autograd,
        lambda x, reused=torch.zeros(SHAPE): torch.div(x, 2, out=reused),  # noqa: B008
    ],
)
def test_any_function_of_one_state_works_over_trials(halve):
    x = torch.arange(12.0).view(2, 3, 2)
    assert torch.equal(ops.Operator(halve).batched(x), torch.arange(12.0).view(2, 3, 2) / 2)
    assert x[-1, -1, -1] == 11


def test_update_blocks_in_any_layout():
    for x in (torch.zeros(2, 3, 1), torch.zeros(3, 2, 1).transpose(0, 1)):
        ops.update_blocks(x, torch.tensor([1, 0]), torch.tensor([0, 2]), torch.tensor([[5.0], [7.0]]))
        assert x[..., 0].tolist() == [[0, 0, 7], [5, 0, 0]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.Operator(torch.sin, averaged=1.5), "averaged"),
        (lambda: ops.Operator(torch.sum)([1, 2]), r"shape \[2\], not shape \[\]"),
        (lambda: ops.Operator(torch.sin, gains=np.eye(2)).gain_matrix(3), "gains for 2 blocks"),
        (lambda: ops.compose(ops.prox_l1(1), torch.sin), "Wrap a function"),
        (lambda: ops.combine([ops.prox_l1(1)] * 2, [0.5, 0.6]), "sum to 1"),
        (lambda: ops.combine([]), "sum to 1"),
        (lambda: ops.affine(np.ones((2, 3))), "square"),
        (lambda: ops.affine(np.eye(2))([1, 2, 3]), "3 entries"),
        (lambda: ops.prox_l1([1, 2])([[1], [2]]), "does not fit"),
        (lambda: ops.project_box(1, 0), "low <= high"),
        (lambda: ops.prox_quadratic(-np.eye(2), [0, 0], 1), "semidefinite"),
        (lambda: ops.gradient_step(torch.sin, smoothness=1, strong_convexity=2), "strong_convexity"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(fp.InputError, match=message):
        mistake()
