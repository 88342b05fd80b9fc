"""From a user's model, data and method to a worker that can train on them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpoint.data import trees
from fedpoint.data.clients import ClientData, Pool, Streamed, Target, numbers_only, read_clients
from fedpoint.engines.simulator.convex_worker import ConvexWorker
from fedpoint.engines.simulator.execution import Sizes, choose_plan, closed_form_plan
from fedpoint.engines.simulator.network_worker import NetworkWorker
from fedpoint.engines.simulator.options import Options
from fedpoint.engines.simulator.randomness import seeded
from fedpoint.engines.simulator.trial_models import differing_constants
from fedpoint.engines.simulator.worker import Worker
from fedpoint.errors import InputError
from fedpoint.methods.protocol import Method, State
from fedpoint.models import labels
from fedpoint.models.convex import ConvexModel, Logistic, Ridge, Softmax
from fedpoint.models.layout import Layout, trainable_layout
from fedpoint.models.objective import Objective
from fedpoint.models.survey import Survey, survey

_LARGEST_TRIAL_BATCH = 256


class Assembly:
    """The checked data, the objective, and what trial calls showed about it. `models` are the trials' starts."""

    def __init__(self, models: Sequence[nn.Module], clients: Any, method: Method, options: Options) -> None:
        self.models, self.options, self.device = models, options, options.chosen_device()
        model = models[0]
        self.target = Target(trainable_layout(model).dtypes[0], self.device)
        self.closed_form = _has_closed_form(model) and options.loss is None and options.objective is None
        if isinstance(model, ConvexModel) and options.precision is not None:
            raise InputError("The convex models work in their own precision. Leave precision out.")
        self.classes: int | None = None
        with seeded(0, self.device):
            self.data = self._read(clients, "Client {}")
            autocast = options.precision == "bf16"
            self.objective = Objective(
                model, options.loss, options.objective, self.data.structure, self.device, autocast
            )
            self.batch = method.largest_batch(int(self.data.sizes.max()))
            sample = partial(
                self.data.walk, min(self.batch, _LARGEST_TRIAL_BATCH), int(self.data.sizes.argmax())
            )
            self.classes = labels.count_classes(self.objective, next(sample()))
            self._require_labels(self.data)
            self.survey = self._survey(next(sample()))
        self.objective.carry(list(dict.fromkeys([*self.survey.moving, *differing_constants(models)])))

    def read(self, clients: Any, label: str = "Client {}") -> ClientData:
        """More data of the same kind: a test set, or the clients of a later round."""
        with seeded(0, self.device):
            data = self._read(clients, label)
        if data.structure != self.data.structure:
            own, wanted = (", ".join(trees.leaf_names(one.structure)) for one in (data, self.data))
            raise InputError(f"{label.format(0)} holds {own}, but the training data holds {wanted}.")
        self._require_labels(data)
        return data

    def _read(self, clients: Any, label: str) -> ClientData:
        data = read_clients(clients, self.target, label)
        if self.closed_form and isinstance(data, Streamed):
            if not data.uniform:
                raise InputError("The clients' rows differ in shape. Give every client the same features.")
            data = data.pooled()
        data.require(numbers_only(data.structure, allow_infinity=self.options.objective is not None))
        return data

    def _require_labels(self, data: ClientData) -> None:
        if (check := labels.label_check(self.objective, self.classes)) is not None:
            data.require(check)

    def _survey(self, leaves: list[Tensor]) -> Survey:
        if not self.closed_form:
            return survey(self.objective, leaves)
        assert self.objective.convex is not None
        # The trials of one client share its rows, when they take them all.
        sharing = self.options.trials if self.batch == self.data.sizes.max() else 1
        row_entries = self.objective.convex.outputs + self.objective.convex.features / sharing
        return Survey(int(row_entries * self.target.dtype.itemsize))

    @property
    def layouts(self) -> dict[str, Layout]:
        """Where the entries of the server's state that make up a model go in the module."""
        return {"x": self.objective.layout, **self.objective.carried}

    def start(self, trials: np.ndarray) -> State:
        """Those entries before training, a row for each of the given trial numbers."""
        return {
            name: torch.stack([layout.read(model) for model in self.models])[trials % len(self.models)].to(
                self.device
            )
            for name, layout in self.layouts.items()
        }

    def worker(self, method: Method, lanes: int) -> Worker:
        """`lanes` is how many there are in a typical round."""
        options, data, layout = self.options, self.data, self.objective.layout
        one = torch.zeros(1, 1, dtype=layout.dtype)
        kept = method.server_state(one) | method.client_state(one)
        vectors = sum(entry.ndim == 2 for entry in kept.values())
        steps = method.typical_steps(max(1, round(data.sizes.mean())))
        sizes = Sizes(layout.size * layout.dtype.itemsize, vectors, self.batch, steps, lanes)
        if self.closed_form:
            assert self.objective.convex is not None
            plan = closed_form_plan(self.survey, sizes, self.device, options.mode, options.chunk)
            return ConvexWorker(self.objective.convex, data, method, plan, options.seed)
        plan = choose_plan(
            self.survey, sizes, self.device, data.uniform, options.mode, options.chunk, options.compile
        )
        return NetworkWorker(self.objective, self.survey, data, method, plan, options.seed)

    def label_counts(self) -> np.ndarray | None:
        """Training rows by client and class, where the data is in memory and has one label per row."""
        data = self.data
        if self.classes is None or not isinstance(data, Pool) or self.classes * len(data.sizes) > 2**24:
            return None
        classes = labels.true_classes(self.objective, data.leaves[-1]).cpu().numpy()
        if classes.ndim != 1 or classes.min() < 0:
            return None
        cells = np.repeat(np.arange(len(data.sizes)) * self.classes, data.sizes) + classes
        return np.bincount(cells, minlength=len(data.sizes) * self.classes).reshape(-1, self.classes)


def _has_closed_form(model: nn.Module) -> bool:
    """Whether this is a built-in convex model that nothing has been changed on."""
    hooked = (
        model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model) or "loss" in vars(model)
    )
    trains_all = all(parameter.requires_grad and parameter.itemsize >= 4 for parameter in model.parameters())
    return type(model) in (Logistic, Softmax, Ridge) and trains_all and not hooked
