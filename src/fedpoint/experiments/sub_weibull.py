"""The tables of "A Stochastic Operator Framework for Optimization and Learning with Sub-Weibull Errors".

The paper leaves several choices open. docs/sub-weibull.md lists the ones that were inferred.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

import fedpoint as fp

CLIENTS, ROWS, FEATURES, TEST_ROWS = 10, 150, 10, 150
L2, STEP = 0.075, 0.184

PAPER_RATES = {
    0.1: 0.9985,
    0.2: 0.9972,
    0.3: 0.9958,
    0.4: 0.9945,
    0.5: 0.9931,
    0.6: 0.9917,
    0.7: 0.9904,
    0.8: 0.9890,
    0.9: 0.9876,
    1.0: 0.9862,
}
# The asymptotic error, then training and test accuracy in percent.
PAPER_NOISES = {
    (0.5, 0.01): (1.305, 90.167, 86.653),
    (0.5, 0.1): (17.842, 72.757, 76.727),
    (1.0, 0.01): (1.482, 89.720, 85.653),
    (1.0, 0.1): (20.406, 71.939, 76.627),
    (2.0, 0.01): (3.162, 84.945, 84.527),
    (2.0, 0.1): (43.330, 67.924, 72.060),
}
PAPER_BATCHES = {
    1: (1.298, 92.251, 89.680),
    5: (1.117, 92.248, 89.753),
    10: (0.970, 92.289, 89.727),
    50: (0.468, 92.619, 88.673),
    100: (0.186, 92.803, 88.667),
    ROWS: (0.0, 92.733, 88.667),
}


class Table(NamedTuple):
    """Our figures beside the paper's, and the mean error by round behind each row, if it was recorded."""

    title: str
    rows: pd.DataFrame
    curves: dict[str, NDArray[np.float64]]


@dataclass
class Experiment:
    """Logistic regression over ten clients, by FedGD. `seed` decides the data and the trials."""

    trials: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        x, y = make_classification(CLIENTS * ROWS + TEST_ROWS, FEATURES, random_state=self.seed)
        self.train, self.test = (x[:-TEST_ROWS], y[:-TEST_ROWS]), (x[-TEST_ROWS:], y[-TEST_ROWS:])
        self.clients = list(zip(*(np.split(part, CLIENTS) for part in self.train), strict=True))

    def asynchrony(self) -> Table:
        """Table I: the error's factor per round, fitted over the second half of `600 / p` rounds."""
        # A start at zero would never leave the span of the data, where convergence is faster.
        start = np.random.default_rng(self.seed).normal(size=FEATURES)
        rows, curves = [], {}
        for p, paper in PAPER_RATES.items():
            result = self._run(fp.FedGD(lr=STEP), round(600 / p), start=start, participation=fp.Bernoulli(p))
            curves[f"p = {p:g}"] = errors = _mean_errors(result)
            late = np.log(errors[len(errors) // 2 :])
            rate = np.exp(np.polyfit(np.arange(len(late)), late, 1)[0])
            rows.append({"p": p, "rate": rate, "paper_rate": paper})
        return Table("Table I: convergence rate by update probability", pd.DataFrame(rows), curves)

    def additive_errors(self) -> Table:
        """Table II: the mean error over rounds 750 to 1,500, under one-sided Weibull noise."""
        rows, curves = [], {}
        for (theta, nu), paper in PAPER_NOISES.items():
            result = self._run(fp.FedGD(lr=STEP), 1500, noise=fp.Weibull(theta, nu, signed=False))
            curves[f"theta = {theta:g}, nu = {nu:g}"] = errors = _mean_errors(result)
            rows.append({"theta": theta, "nu": nu, **self._beside(paper, errors[750:].mean(), result)})
        return Table("Table II: error and accuracy (%) under Weibull noise", pd.DataFrame(rows), curves)

    def stochastic_gradients(self) -> Table:
        """Table III: the mean error after 750 rounds, with the paper's batches and with unbiased ones."""
        solver = LogisticRegression(
            alpha=L2 * CLIENTS * ROWS, fit_intercept=False, solver="newton-cg", tol=1e-12
        )
        optimum = solver.fit(*self.train).coef_[0]

        def error(result: fp.Result) -> float:
            return np.linalg.norm(_weights(result) - optimum, axis=1).mean()

        rows = []
        for size, paper in PAPER_BATCHES.items():
            # The paper's figures fit a batch's sum divided by all the client's rows, with the whole penalty.
            # That is a batch's mean under a shorter step and a heavier penalty.
            share, batch_size = size / ROWS, size if size < ROWS else None
            result = self._run(fp.FedGD(lr=STEP * share, batch_size=batch_size), 750, l2=L2 / share)
            unbiased = self._run(fp.FedGD(lr=STEP, batch_size=batch_size), 750) if batch_size else result
            figures = self._beside(paper, error(result), result)
            rows.append({"batch_size": size, **figures, "unbiased_error": error(unbiased)})
        return Table("Table III: error and accuracy (%) by batch size", pd.DataFrame(rows), {})

    def _run(
        self, method: fp.FedGD, rounds: int, l2: float = L2, start: Any = 0.0, **conditions: Any
    ) -> fp.Result:
        model = fp.Logistic(FEATURES, l2=l2, bias=False)
        model.weight.detach().copy_(torch.as_tensor(start))
        setting: dict[str, Any] = {
            "trials": self.trials,
            "seed": self.seed,
            "device": "cpu",
            "progress": False,
        }
        return fp.simulate(model, self.clients, method, rounds=rounds, **setting, **conditions)

    def _beside(self, paper: tuple[float, ...], error: float, result: fp.Result) -> dict[str, float]:
        weights = _weights(result)
        train, test = (100 * np.mean((weights @ x.T > 0) == y) for x, y in (self.train, self.test))
        ours = {"error": error, "train_accuracy": train, "test_accuracy": test}
        figures: dict[str, float] = {}
        for (name, value), printed in zip(ours.items(), paper, strict=True):
            figures |= {name: value, f"paper_{name}": printed}
        return figures


def plot(asynchrony: Table, additive_errors: Table, stochastic_gradients: Table) -> Figure:
    """Each table beside the paper's figures, under the error curves of the first two."""
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    axes = figure.subplot_mosaic("aaabbb;ccddee")
    for ax, table in ((axes["a"], asynchrony), (axes["b"], additive_errors)):
        colors = colormaps["viridis"](np.linspace(0, 0.9, len(table.curves)))
        for (name, errors), color in zip(table.curves.items(), colors, strict=True):
            ax.semilogy(errors, label=name, color=color)
        ax.set(xlabel="round", ylabel="mean distance to the optimum")
    axes["a"].set_title("Random updates")
    axes["b"].set_title("Weibull noise")
    for key, name, table, labels, y in (
        ("c", "Table I", asynchrony, ["p"], "rate"),
        ("d", "Table II", additive_errors, ["theta", "nu"], "error"),
        ("e", "Table III", stochastic_gradients, ["batch_size"], "error"),
    ):
        ticks = ["\n".join(f"{value:g}" for value in row) for row in table.rows[labels].to_numpy()]
        axes[key].plot(ticks, table.rows[y], "o", label="fedpoint")
        axes[key].plot(ticks, table.rows[f"paper_{y}"], "x", color="black", label="paper")
        axes[key].set(title=name, xlabel=", ".join(labels).replace("_", " "), ylabel=y)
    axes["d"].set_yscale("log")
    axes["e"].plot(ticks, stochastic_gradients.rows["unbiased_error"], "s", label="fedpoint, unbiased batch")
    for ax in axes.values():
        ax.legend(frameon=False, fontsize="small")
    axes["b"].legend(frameon=False, fontsize="small", loc="lower right", ncols=3)
    return figure


def _mean_errors(result: fp.Result) -> NDArray[np.float64]:
    return result.history.groupby("round")["distance"].mean().to_numpy()


def _weights(result: fp.Result) -> NDArray[np.float64]:
    return torch.cat([model.state_dict()["weight"] for model in result.models]).numpy()
