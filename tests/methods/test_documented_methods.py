import pytest
import torch
from manual import ROOT, blocks, run_page

import fedpoint as fp

DOCS = ROOT / "docs"


@pytest.fixture(scope="module")
def page():
    return run_page(DOCS / "custom-methods.md")


def test_the_new_method_is_short_and_matches_a_hand_calculation(page):
    """The mean gradient is y - 1. The directions are -1/2 and -3/8, so x = 7/16 and previous = -7/16.

    Then they are -9/32 - 7/32 = -1/2 and -5/32 - 7/32 = -3/8 again, so x = 7/8.
    """
    (_, code), *_ = blocks(DOCS / "custom-methods.md", "python")
    assert len(code.splitlines()) < 30
    for rounds, expected in ((1, 7 / 16), (2, 7 / 8)):
        result = fp.simulate(fp.Ridge(1, l2=0, bias=False), page["clients"], page["method"], rounds=rounds)
        assert result.model.weight.item() == pytest.approx(expected, abs=1e-15)


def test_the_vote_moves_until_it_ties(page):
    assert page["result"].model.weight.item() == 0.25


@pytest.mark.parametrize(
    ("row", "method"),
    [
        ("FedAvg, FedProx", fp.FedProx()),
        ("The same with `momentum`", fp.FedAvg(momentum=0.9)),
        ("FedAdagrad, FedAdam, FedYogi", fp.FedYogi()),
        ("Scaffold", fp.Scaffold()),
        ("FedVARP", fp.FedVARP()),
        ("DiLoCo", fp.DiLoCo()),
        ("SAVIC", fp.SAVIC()),
        ('SAVIC with `scope="local"`', fp.SAVIC(scope="local")),
        ("FedGD", fp.FedGD()),
    ],
)
def test_the_table_of_what_is_sent_and_stored(row, method):
    clients = [(torch.ones(1, 1), torch.ones(1))]
    last = fp.simulate(fp.Ridge(1, bias=False), clients, method, rounds=2).history.iloc[-1]
    client, server = (
        sum(entry.ndim == 2 for entry in state(torch.zeros(1, 1)).values())
        for state in (method.client_state, method.server_state)
    )
    line = f"| {row} | {last.bytes_down / 8:g} | {last.bytes_up / 8:g} | {client} | {server - 1} |"
    assert line in (DOCS / "methods.md").read_text()
