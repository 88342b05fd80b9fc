import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fedpoint.models import rewrites

COLUMN, TABLE = torch.tensor([[1.0], [2.0]]), torch.arange(6.0).view(2, 3)

NEEDLESS_VIEWS = {
    "expanded factor": (lambda column, table: column.expand(2, 3) * table, 1),
    "expansion that shapes the product": (lambda column, table: column.expand(2, 3) * column, 2),
    "expansion that decides the type": (lambda column, table: column.double().sum().expand(2, 3) * table, 4),
    "expansion times a number": (lambda column, table: column.expand(2, 3) * 2, 2),
    "sum and view": (lambda column, table: table.sum([0], True).view(3), 1),
    "sum and squeeze": (lambda column, table: table.sum([-1], True).squeeze(1), 1),
    "sum and another shape": (lambda column, table: table.sum([0], True).view(3, 1), 2),
    "sum used twice": (lambda column, table: (total := table.sum([1], True)).view(2) + total, 3),
    "sum reshaped in place": (lambda column, table: table.sum([0], True).view(3).unsqueeze_(1), 3),
}


@pytest.mark.parametrize(("function", "operations"), NEEDLESS_VIEWS.values(), ids=NEEDLESS_VIEWS)
def test_only_needless_views_are_dropped(function, operations):
    module = make_fx(function)(COLUMN, TABLE)
    rewrites.drop_needless_views(module.graph)
    module.recompile()
    torch.testing.assert_close(module(COLUMN, TABLE), function(COLUMN, TABLE), rtol=0, atol=0)
    assert sum(node.op == "call_function" for node in module.graph.nodes) == operations
