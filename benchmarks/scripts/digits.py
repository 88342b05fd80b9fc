"""`fedpoint train` by hand: local Adam on digits at ten skewed clients, tested in every round.

With step sizes as arguments, it is `fedpoint compare` of local SGD at those steps, over three seeds.
"""

import sys

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import nn

random = np.random.default_rng(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
x = ((x - x.mean()) / x.std()).float()
steps = [float(word) for word in sys.argv[1:]]
test, validation, rest = np.split(random.permutation(len(y)), [360, 504 if steps else 360])
shares = random.dirichlet([0.3] * 10, size=10)
owners = np.array([random.choice(10, p=shares[label]) for label in y[rest].tolist()])
clients = [(x[own], y[own]) for client in np.unique(owners) for own in [rest[owners == client]]]


@torch.no_grad()
def score(model: nn.Module, rows: np.ndarray) -> dict[str, float]:
    logits, labels = model(x[rows]), y[rows]
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"test_loss": nn.functional.cross_entropy(logits, labels).item(), "test_accuracy": accuracy.item()}


def train(kind: type, lr: float, rounds: int, seed: int) -> tuple[nn.Module, pd.DataFrame]:
    torch.manual_seed(seed)
    model, history = nn.Sequential(nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 10)), []
    optimizer, values = kind(model.parameters(), lr, fused=True), [p.detach() for p in model.parameters()]
    for _ in range(rounds):
        start, mean = [value.clone() for value in values], [torch.zeros_like(value) for value in values]
        for own_x, own_y in clients:
            for rows in torch.randint(len(own_y), (18, 32)):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(own_x[rows]), own_y[rows]).backward()
                optimizer.step()
            torch._foreach_add_(mean, values, alpha=len(own_y) / len(rest))
            torch._foreach_copy_(values, start)
        torch._foreach_copy_(values, mean)
        history.append(score(model, test))
    return model, pd.DataFrame(history)


if steps:
    tried = [[train(torch.optim.SGD, lr, 10, seed) for seed in range(3)] for lr in steps]
    runs = min(tried, key=lambda runs: sum(score(model, validation)["test_loss"] for model, _ in runs))
else:
    runs = [train(torch.optim.Adam, 1e-3, 50, 0)]
save_file(runs[0][0].state_dict(), "run/model.safetensors")
pd.concat(history for _, history in runs).to_csv("run/history.csv")
