import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fedpoint as fp
from fedpoint.models.preconditioner import Preconditioner

ROWS, FEATURES, L2 = 20, 10, 0.1
X = np.random.default_rng(0).normal(size=(ROWS, FEATURES))


def at_zero(model):
    """All rows curve alike there, so the 40 draws take each twice, and the estimate is exact."""
    block = model.block(torch.tensor(X)[None], model.encode(torch.arange(ROWS) % 2)[None])
    preconditioner, size = Preconditioner(model, block), sum(map(torch.numel, model.parameters()))
    preconditioner.move_to(torch.zeros(1, 1, size).double(), lasting=False)
    return preconditioner, torch.linspace(-1, 2, size).double()[None, None]


@pytest.mark.parametrize("bias", [True, False])
def test_it_solves_with_the_hessian(bias):
    preconditioner, residual = at_zero(fp.Logistic(FEATURES, L2, bias))
    design = np.column_stack([X, np.ones(ROWS)]) if bias else X
    gram = design.T @ design / (4 * ROWS)
    hessian = gram + np.diag(1e-4 * gram.diagonal() + L2)
    assert_allclose(preconditioner(residual)[0, 0], np.linalg.solve(hessian, residual[0, 0]), rtol=1e-12)


@pytest.mark.parametrize("uses, lasting, renewed", [(1, False, False), (1, True, True), (4, False, True)])
def test_an_estimate_that_will_last_is_made_sooner(uses, lasting, renewed):
    preconditioner, residual = at_zero(fp.Logistic(FEATURES, L2))  # An estimate costs four uses.
    before = [preconditioner(residual) for _ in range(uses)][-1]
    preconditioner.move_to(residual, lasting)
    assert torch.equal(preconditioner(residual), before) != renewed
