"""Measuring the server's models on held-out data."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

from fedpoint.data import trees
from fedpoint.data.clients import ClientData, client_weights, is_dataset
from fedpoint.engines.simulator.assembly import Assembly
from fedpoint.errors import InputError
from fedpoint.methods.protocol import State
from fedpoint.models import labels, losses

_BATCH_BYTES = {"cpu": 2**23, "cuda": 2**30}
Values = dict[str, NDArray[np.float64]]


@dataclass(frozen=True)
class TrainingLoss:
    """A metric: the run's objective over all training data, in eval mode. It costs a pass over that data.

    >>> simulate(model, clients, method, rounds=10, metrics={"full_loss": TrainingLoss()})
    """


class Evaluator:
    def __init__(self, assembly: Assembly, taken_names: Iterable[str]) -> None:
        options, self.objective = assembly.options, assembly.objective
        self.assembly, self.weighting = assembly, options.weights
        metrics = dict(options.metrics or {})
        self.training_losses = [name for name, metric in metrics.items() if isinstance(metric, TrainingLoss)]
        self.metrics = {name: metric for name, metric in metrics.items() if name not in self.training_losses}
        self.by_client = _is_per_client(options.test, assembly.data.structure)
        self.test: ClientData | None = None
        if self.by_client:
            if len(options.test) != len(assembly.data.sizes):
                raise InputError(
                    f"test has {len(options.test)} sets for {len(assembly.data.sizes)} clients. "
                    "Give one set, or one per client."
                )
            self.test = assembly.read(options.test, "The test set of client {}")
        elif options.test is not None:
            self.test = assembly.read([options.test], "The test set")
        self.columns = ["test_loss", "test_accuracy"] * (self.test is not None)
        _check_metrics(metrics, [*taken_names, *self.columns], self.test is not None)
        self.columns += metrics
        # Each batch reads all weights, so a large model needs more rows than fit the cache.
        weight_bytes = sum(t.nbytes for t in self.objective.tensors.values() if t.layout == torch.strided)
        batch_bytes = max(_BATCH_BYTES[assembly.device.type], weight_bytes * (assembly.device.type == "cpu"))
        self._rows_at_once = max(1, batch_bytes // assembly.survey.row_bytes)
        survey, self._autograd = assembly.survey, assembly.survey.differentiates
        self._stacks = not (
            survey.obstacle
            or survey.convolutions
            or self.metrics
            or self.objective.own_modes
            or self.objective.recurrent
        )

    def measure(self, server: State, training: ClientData) -> Values:
        """Each column's value for each trial."""
        values = {} if self.test is None else self._on_test(server, self.test, None)
        if self.training_losses:
            weights = client_weights(training.sizes, self.weighting)
            if self.weighting == "samples":
                loss = self._means(server, training, None)[0]
            else:
                loss = np.mean(
                    [self._means(server, training, one)[0] for one in np.flatnonzero(weights).tolist()],
                    axis=0,
                )
            if self.objective.convex is not None:
                loss = loss + self.objective.convex.l2 / 2 * server["x"].square().sum(1).cpu().numpy()
            values |= dict.fromkeys(self.training_losses, loss)
        return values

    def per_client(self, server: State) -> pd.DataFrame | None:
        """The first trial's metrics on each client's own test set, if there is one for each."""
        if self.test is None or not self.by_client:
            return None
        first = {name: server[name][:1] for name in self.assembly.layouts}
        rows = {
            client: {name: value[0] for name, value in self._on_test(first, self.test, client).items()}
            for client in np.flatnonzero(self.test.sizes).tolist()
        }
        table = pd.DataFrame.from_dict(rows, orient="index").reindex(range(len(self.test.sizes)))
        table.insert(0, "test_rows", self.test.sizes)
        return table

    def _on_test(self, server: State, data: ClientData, client: int | None) -> Values:
        names = ["test_loss", "test_accuracy", *self.metrics]
        if not self.metrics:
            return dict(zip(names, self._means(server, data, client), strict=True))
        trials = (
            {name: server[name][trial : trial + 1] for name in self.assembly.layouts}
            for trial in range(len(server["x"]))
        )
        table = np.array([self._with_metrics(one, data, client) for one in trials])
        return dict(zip(names, table.T, strict=True))

    def _tensors(self, server: State, trials: int | slice) -> tuple[list[Tensor], list[Tensor]]:
        """Copies, since a model may write to its own tensors as it runs."""
        flat = {name: server[name][trials].clone() for name in self.assembly.layouts}
        flat["x"].requires_grad_(self._autograd)
        parameters, *buffers = (layout.views(flat[name]) for name, layout in self.assembly.layouts.items())
        return parameters, [buffer for group in buffers for buffer in group]

    @contextmanager
    def _evaluating(self, tensors: tuple[list[Tensor], list[Tensor]]) -> Iterator[None]:
        with torch.set_grad_enabled(self._autograd):
            self.objective.bind(*tensors)
            with self.objective.evaluating(), self.objective.precision():
                yield

    def _means(
        self, server: State, data: ClientData, client: int | None, pairs: list[Any] | None = None
    ) -> tuple[NDArray[np.float64], ...]:
        """Each trial's mean loss and accuracy. For one trial, `pairs` can collect the outputs and targets."""
        trials, rows = len(server["x"]), int(data.sizes.sum() if client is None else data.sizes[client])
        # The size of a batch must not depend on the mode, as a loss need not be a plain mean over rows.
        together = min(trials, self._rows_at_once // min(rows, self._rows_at_once)) if self._stacks else 1
        sums = server["x"].new_zeros(trials, 4, dtype=torch.float64)
        score: Callable[..., Tensor] = partial(self._score, pairs)
        if together > 1:
            score = torch.vmap(score, (0, 0, None), randomness="different")
        try:
            for first in range(0, trials, together):
                which = first if together == 1 else slice(first, first + together)
                with self._evaluating(tensors := self._tensors(server, which)):
                    for leaves in data.walk(self._rows_at_once, client):
                        sums[which] += score(*tensors, leaves)
        except Exception:
            if together == 1:
                raise
            self._stacks = False  # In eval mode a model may take a path that vmap cannot.
            return self._means(server, data, client)
        totals, counts = sums.T.cpu().numpy().reshape(2, 2, trials).swapaxes(0, 1)
        return tuple(np.divide(totals, counts, out=np.full((2, trials), np.nan), where=counts > 0))

    def _score(
        self, pairs: list[Any] | None, parameters: list[Tensor], buffers: list[Tensor], leaves: list[Tensor]
    ) -> Tensor:
        """A batch's summed loss, what that sum is over, its right answers and its labels."""
        objective, batch = self.objective, self.objective.batch(leaves)
        objective.bind(parameters, buffers)
        weight = hits = None
        if objective.custom is not None:
            loss = objective.custom(objective.module, batch)
        else:
            output = objective.module(batch[0])
            if pairs is not None:
                pairs.append(tree_map(_readable, (output, batch[1])))
            loss, hits = objective.loss(output, batch[1]), labels.hits(objective, output, batch[1])
            weight = None if objective.plain_labels else losses.mean_weight(objective.given_loss, batch[1])
        loss = loss.detach().reshape(()).double()
        if weight is None:
            weight = torch.full_like(loss, len(leaves[0]))
        else:
            loss = loss.where(weight > 0, 0)
        return torch.stack([loss * weight, weight, *(hits or [torch.zeros_like(loss)] * 2)])

    def _with_metrics(self, trial: State, data: ClientData, client: int | None) -> list[float]:
        """Loss, accuracy and the user's metrics: on all outputs at once, or with an objective by batches."""
        objective, metrics = self.objective, self.metrics.values()
        pairs: list[Any] = []
        own = [mean[0] for mean in self._means(trial, data, client, pairs)]
        if objective.custom is None:
            output, target = tree_map(_joined, *pairs)
            return own + [float(metric(output, target)) for metric in metrics]
        batches = (
            (objective.batch(leaves), len(leaves[0])) for leaves in data.walk(self._rows_at_once, client)
        )
        with self._evaluating(self._tensors(trial, 0)):
            table = [
                [rows, *(_number(metric(objective.module, batch)) for metric in metrics)]
                for batch, rows in batches
            ]
        return own + np.average(table, 0, [line[0] for line in table])[1:].tolist()


def _readable(value: Any) -> Tensor | None:
    """A copy on the CPU and in full precision, for NumPy and scikit-learn. Only tensors can be joined."""
    if not isinstance(value, Tensor):
        return None
    return value.detach().to(
        "cpu", torch.float32 if value.dtype == torch.bfloat16 else value.dtype, copy=True
    )


def _joined(*parts: Any) -> Tensor | None:
    return None if parts[0] is None else torch.cat(torch.atleast_1d(parts))


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def _is_per_client(test: Any, structure: trees.Structure) -> bool:
    if not isinstance(test, Sequence) or isinstance(test, str) or not test:
        return False
    return is_dataset(test[0]) or trees.flatten(test[0], []) == structure


def _check_metrics(metrics: Mapping[str, Any], taken: list[str], has_test: bool) -> None:
    for name, metric in metrics.items():
        if not isinstance(name, str) or name in taken:
            raise InputError(
                f"A metric cannot be called {name!r}. Use text that is none of {', '.join(taken)}."
            )
        if not isinstance(metric, TrainingLoss):
            if not callable(metric):
                raise InputError(
                    f"The metric {name!r} must be a function or fp.TrainingLoss(), not {metric!r}."
                )
            if not has_test:
                raise InputError(f"The metric {name!r} is measured on held-out data. Pass test= as well.")
