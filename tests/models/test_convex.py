import math

import pytest
import torch
from torch.func import functional_call, grad, jacrev, vmap
from torch.testing import assert_close

import fedpoint as fp

KINDS = ["logistic", "softmax", "ridge"]
TIGHT = {"rtol": 1e-11, "atol": 1e-13}


def make(kind, groups=2, rows=9, vectors=2, bias=True, features=4):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    if kind == "softmax":
        model, target = fp.Softmax(features, 3, l2=0.3, bias=bias), draw(groups, rows, 3).argmax(2)
    elif kind == "logistic":
        model, target = fp.Logistic(features, l2=0.3, bias=bias), (draw(groups, rows) > 0).long()
    else:
        model, target = fp.Ridge(features, l2=0.3, bias=bias), draw(groups, rows)
    size = sum(parameter.numel() for parameter in model.parameters())
    return model, draw(groups, rows, features), target, 0.5 * draw(groups, vectors, size)


def prepare(model, x, target, weights=None):
    return model.block(x, model.encode(target.flatten()).view(target.shape), weights)


def objective(model, x, target):
    def at(z):
        count = model.weight.numel()
        parameters = {"weight": z[:count].view_as(model.weight)}
        if model.bias is not None:
            parameters["bias"] = z[count:]
        return model.loss(functional_call(model, parameters, x), target) + model.l2 / 2 * z.square().sum()

    return at


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "vectors", "bias", "padded", "features"),
    [(9, 1, True, False, 4), (9, 5, True, False, 4), (9, 5, False, False, 4), (9, 5, True, True, 4),
     (11000, 1, True, True, 30)],
)  # fmt: skip
def test_closed_forms_match_autograd(kind, rows, vectors, bias, padded, features):
    model, x, target, z = make(kind, rows=rows, vectors=vectors, bias=bias, features=features)
    sizes = torch.tensor([rows, rows - 4 * padded])
    weights = (torch.arange(rows) < sizes[:, None]).double() / sizes[:, None]
    block, v = prepare(model, x, target, weights if padded else None), z.flip(2)
    value, gradient = model.value_and_gradient(z, block)
    for group, size in enumerate(sizes):
        f = objective(model, x[group, :size], target[group, :size])
        hessian = vmap(jacrev(grad(f)))(z[group])
        assert_close(value[group], vmap(f)(z[group]), **TIGHT)
        assert_close(gradient[group], vmap(grad(f))(z[group]), **TIGHT)
        assert_close(model.hessian(z, block)[group], hessian, **TIGHT)
        assert_close(model.hessian_diagonal(z, block)[group], hessian.diagonal(0, 1, 2), **TIGHT)
        assert_close(
            model.hessian_product(z, v, block)[group], (hessian @ v[group, ..., None])[..., 0], **TIGHT
        )


@pytest.mark.parametrize(
    ("rows", "missing", "bias"),
    [(9, 0, True), (8, 0, False), (9, 4, True), (256, 0, True), (1500, 1490, True)],
)
def test_runs_of_points_match_autograd(rows, missing, bias):
    model, x, target, z = make("logistic", rows=rows, vectors=5, bias=bias)
    sizes, z, edges = torch.tensor([rows, rows - missing]), z.flatten(0, 1), [0, 3, 10]
    weights = (torch.arange(rows) < sizes[:, None]).double() / sizes[:, None]
    value, gradient = model.in_runs(z, edges, prepare(model, x, target, weights if missing else None))
    for group, size in enumerate(sizes):
        f, run = objective(model, x[group, :size], target[group, :size]), slice(*edges[group : group + 2])
        assert_close(value[run], vmap(f)(z[run]), **TIGHT)
        assert_close(gradient[run], vmap(grad(f))(z[run]), **TIGHT)


@pytest.mark.parametrize("margin", [-1e6, -30, 50, 1e6, math.nan])
def test_runs_leave_extreme_margins_to_the_general_form(margin):
    model, z = fp.Logistic(1, l2=0, bias=False), torch.zeros(8, 1, dtype=torch.float64)
    block = prepare(model, torch.ones(1, 150, 1, dtype=torch.float64), torch.ones(1, 150))
    assert model.in_runs(z, [0, 8], block)[0].tolist() == pytest.approx([math.log(2)] * 8, rel=1e-13)
    z[5] = margin
    assert model.in_runs(z, [0, 8], block) is None


@pytest.mark.parametrize("kind", KINDS)
def test_float32_stays_float32(kind):
    model, x, target, z = make(kind, vectors=5)
    expected = model.value_and_gradient(z, prepare(model, x, target))
    found = model.value_and_gradient(z.float(), prepare(model, x.float(), target))
    assert_close(found, tuple(each.float() for each in expected))


@pytest.mark.parametrize("vectors", [1, 8])
@pytest.mark.parametrize(
    ("margin", "loss", "slope"),
    [(-1e6, 1e6, -1), (-30, 30 + math.exp(-30), -1 + math.exp(-30)), (0, math.log(2), -0.5),
     (50, math.exp(-50), -math.exp(-50)), (1e6, 0, 0)],
)  # fmt: skip
def test_huge_margins_keep_their_relative_accuracy(vectors, margin, loss, slope):
    x, labels = torch.ones(1, 150, 1, dtype=torch.float64), torch.ones(1, 150)
    for model, z in (
        (fp.Logistic(1, l2=0, bias=False), [margin]),
        (fp.Softmax(1, 2, l2=0, bias=False), [0, margin]),
    ):
        points = torch.tensor(z, dtype=torch.float64).repeat(1, vectors, 1)
        value, gradient = model.value_and_gradient(points, prepare(model, x, labels))
        assert value[0, 0].item() == pytest.approx(loss, rel=1e-13, abs=0)
        assert gradient[0, 0, -1].item() == pytest.approx(slope, rel=1e-13, abs=0)


def test_a_diverged_vector_leaves_its_neighbours_alone():
    model, x, target, z = make("logistic", vectors=6)
    block = prepare(model, x, target)
    value, gradient = model.value_and_gradient(z, block)
    z[:, 0] = math.nan
    spoiled_value, spoiled_gradient = model.value_and_gradient(z, block)
    assert spoiled_value[:, 0].isnan().all()
    assert_close((spoiled_value[:, 1:], spoiled_gradient[:, 1:]), (value[:, 1:], gradient[:, 1:]), **TIGHT)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [2, 30])
def test_constants_hold_everywhere(kind, rows):
    model, x, target, z = make(kind, rows=rows, vectors=40)
    z = z * torch.logspace(-9, 1, 40, dtype=torch.float64)[:, None]
    block = prepare(model, x, target)
    curvature = torch.linalg.eigvalsh(model.hessian(z, block))[..., -1].amax(1)
    assert (curvature <= model.smoothness(block)).all()
    if kind != "softmax":
        assert_close(curvature, model.smoothness(block), **TIGHT)

    alone, points = prepare(model, x[0, :, None], target[0, :, None]), z[:1].repeat(rows, 1, 1)
    assert_close(model.row_smoothness(block)[0], model.smoothness(alone), **TIGHT)
    slopes = (model.value_and_gradient(points, alone)[1] - model.l2 * points).norm(dim=2).amax(1)
    bounds = model.row_gradient_bounds(block)
    assert bounds is None if kind == "ridge" else (slopes <= bounds[0] * (1 + 1e-12)).all()


def test_a_new_model_is_a_zero_linear_layer_in_float64():
    model = fp.Softmax(5, 3)
    assert_close(model.state_dict(), {"weight": torch.zeros(3, 5).double(), "bias": torch.zeros(3).double()})
    assert fp.Logistic(5)(torch.ones(1, 5)).shape == fp.Ridge(5, bias=False)(torch.ones(1, 5)).shape == (1,)


def test_logistic_takes_either_coding_and_a_column():
    model, output = fp.Logistic(1), torch.tensor([2.0, 1.0])
    expected = (math.log1p(math.exp(-2)) + math.log1p(math.e)) / 2
    for labels in ([1, 0], [1, -1], [[1.0], [0.0]], [True, False]):
        target = torch.tensor(labels)
        assert model.loss(output, target).item() == pytest.approx(expected)
        assert model.encode(target).tolist() == [1, -1]
        assert (model.predict(output) == model.classes(target)).tolist() == [True, False]


def test_ridge_does_not_broadcast_a_column_of_targets():
    assert fp.Ridge(1).loss(torch.tensor([1.0, 2.0]), torch.tensor([[1.0], [4.0]])) == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fp.Logistic(2).encode(torch.tensor([0, 1, 2])), "include 0, 1, 2"),
        (lambda: fp.Logistic(2).encode(torch.tensor([-1, 0, 1])), "include -1, 0, 1"),
        (lambda: fp.Softmax(2, 3).encode(torch.tensor([0, 3])), "one is 3"),
        (lambda: fp.Softmax(2, 3).encode(torch.tensor([0.5])), "one is 0.5"),
        (lambda: fp.Softmax(2, 3).encode(torch.tensor([math.nan])), "one is nan"),
        (lambda: fp.Softmax(2, 3).encode(torch.eye(3)), "one target per row"),
        (lambda: fp.Softmax(2, 1), "classes"),
        (lambda: fp.Ridge(2, l2=-1), "l2"),
        (lambda: fp.Ridge(2)(torch.ones(4, 3)), r"\[rows, 2\], not \[4, 3\]"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(fp.InputError, match=message):
        mistake()
