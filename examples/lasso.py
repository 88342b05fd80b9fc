"""A lasso, solved by updating two of its ten blocks of coefficients at a time."""

import torch

import fedpoint as fp
from fedpoint import operators as ops

rows, blocks, width, penalty = 200, 10, 4, 0.1
generator = torch.Generator().manual_seed(0)
a = torch.randn(rows, blocks * width, generator=generator, dtype=torch.float64)
truth = torch.zeros(blocks * width, dtype=torch.float64)
truth[::8] = 2.0
b = a @ truth + 0.1 * torch.randn(rows, generator=generator, dtype=torch.float64)


def gradient(x):
    """Of |a x - b|^2 / (2 rows), at one state of shape [blocks, width]."""
    return (a.T @ (a @ x.flatten() - b) / rows).view(blocks, width)


curvatures = torch.linalg.eigvalsh(a.T @ a / rows).tolist()
step = 1 / curvatures[-1]
operator = ops.forward_backward(
    ops.gradient_step(gradient, step, smoothness=curvatures[-1], strong_convexity=curvatures[0]),
    ops.prox_l1(step * penalty),
)
x0 = torch.zeros(blocks, width, dtype=torch.float64)
result = fp.iterate(operator, x0, steps=600, participation=fp.Cohort(2), trials=20)

print(operator)
print("Coefficients kept:", result.x[0].flatten().nonzero().flatten().tolist())
print(result.history.groupby("step")[["residual", "cumulative_residual"]].mean().iloc[::100])
