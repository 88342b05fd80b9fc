"""Draws the README's picture: three methods on skewed digits, each with its step size tuned."""

from pathlib import Path

import fedpoint as fp

(x, y), test, classes = fp.datasets.digits()
comparison = fp.compare(
    lambda: fp.MLP(64, len(classes)),
    fp.partition((x[200:], y[200:]), 20, fp.Dirichlet(0.1)),
    {"FedAvg": fp.FedAvg(), "Scaffold": fp.Scaffold(), "SAVIC": fp.SAVIC()},
    grid={"lr": [0.03, 0.1, 0.3, 1.0], "SAVIC": {"lr": [0.001, 0.003, 0.01, 0.03]}},
    rounds=30,
    trials=5,
    validation=(x[:200], y[:200]),
    test=test,
)
print(comparison.table())
comparison.plot("test_loss", log=True).savefig(Path(__file__).parents[1] / "docs" / "comparison.png", dpi=100)
