"""`fedpoint train FOLDER --target outcome` by hand: L-BFGS on the sites' summed gradients."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

table = pd.concat({file: pd.read_csv(file) for file in sorted(Path(sys.argv[1]).glob("*.csv"))})
site, y = torch.tensor(table.index.codes[0]), torch.tensor((table.pop("outcome") == "yes").to_numpy(float))
held_out = np.random.default_rng(0).random(len(table)) < 0.2
numbers = table.select_dtypes("number")[~held_out]
features = pd.get_dummies(table, dtype=float).assign(bias=1.0)
mean = numbers.mean().reindex(features.columns, fill_value=0.0)
scale = numbers.std().reindex(features.columns, fill_value=1.0)
x, test = torch.tensor(((features - mean) / scale).to_numpy()), torch.from_numpy(held_out)
clients = [(x[own], y[own]) for own in ((site == number) & ~test for number in site.unique())]
x_test, y_test, l2 = x[test], y[test], max(1 / len(numbers), 1e-4)

weight, history = x.new_zeros(x.shape[1]), []


def run_round() -> torch.Tensor:
    value, weight.grad = l2 / 2 * weight @ weight, l2 * weight
    for own_x, own_y in clients:
        logits = own_x @ weight
        value += log_loss(logits, own_y, reduction="sum") / len(numbers)
        weight.grad += (logits.sigmoid() - own_y) @ own_x / len(numbers)
    logits = x_test @ weight
    accuracy = ((logits > 0) == y_test).double().mean()
    history.append({"test_loss": log_loss(logits, y_test).item(), "test_accuracy": accuracy.item()})
    return value


# A gradient no longer than 1e-4 * l2 puts the weights within 1e-4 of the optimum.
limits = {"max_iter": 1000, "tolerance_grad": 1e-4 * l2 / len(weight) ** 0.5, "tolerance_change": 0}
torch.optim.LBFGS([weight], line_search_fn="strong_wolfe", **limits).step(run_round)
pd.DataFrame({"mean": mean, "scale": scale, "weight": weight.numpy()}).to_csv("run/model.csv")
pd.DataFrame(history).to_csv("run/history.csv")
