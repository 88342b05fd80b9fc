"""From a user's model, data and method to a worker that can train on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpoint import streams
from fedpoint.data import trees
from fedpoint.data.clients import ClientData, Pool, Streamed, Target, numbers_only, read_clients
from fedpoint.engines.randomness import seeded
from fedpoint.engines.simulator.convex_worker import ConvexWorker
from fedpoint.engines.simulator.execution import Plan, Sizes, choose_plan, closed_form_plan
from fedpoint.engines.simulator.network_worker import NetworkWorker
from fedpoint.engines.simulator.options import Options
from fedpoint.engines.simulator.trial_models import differing_constants
from fedpoint.engines.simulator.worker import Worker
from fedpoint.errors import InputError
from fedpoint.methods.protocol import Method, State
from fedpoint.models import labels, losses
from fedpoint.models.convex import ConvexModel, has_closed_form
from fedpoint.models.first_call import refusing_misfits, trial_tensors
from fedpoint.models.layout import Layout, require_real, trainable_layout
from fedpoint.models.objective import Objective
from fedpoint.models.survey import Survey, survey

_LARGEST_TRIAL_BATCH = 256
_MOST_TRIAL_CLIENTS = 16
_FEWEST_RECURRENT_LANES = 6


class Assembly:
    """The checked data, the objective, and what trial calls showed. `models` are the trials' starts."""

    def __init__(self, models: Sequence[nn.Module], clients: Any, method: Method, options: Options) -> None:
        self.models, self.options, self.device = models, options, options.chosen_device()
        model = models[0]
        self.target = Target(trainable_layout(model).dtypes[0], self.device)
        self.closed_form = has_closed_form(model) and options.loss is None and options.objective is None
        if isinstance(model, ConvexModel) and options.precision is not None:
            raise InputError("The convex models work in their own precision. Leave precision out.")
        if options.precision is not None and self.target.dtype == torch.float64:
            raise InputError("precision='bf16' does nothing to a float64 model. Pass model.float().")
        self.classes: int | None = None
        self.drift: Callable[[int], Any] | None = clients if callable(clients) else None
        with seeded(self._key(0) if self.drift else 0, self.device):
            self.data = self._read(self.drift(0) if self.drift else clients, "Client {}")
            autocast = options.precision == "bf16"
            self.objective = Objective(
                model, options.loss, options.objective, self.data.structure, self.device, autocast
            )
            self.batch = method.largest_batch(int(self.data.sizes.max()))
            self._trial_rows = min(self.batch, _LARGEST_TRIAL_BATCH)
            leaves = next(self._trial_batches())
            self._tried_shapes = {tuple(leaf.shape[1:] for leaf in leaves)}
            self.classes = labels.count_classes(self.objective, leaves)
            self._require_labels(self.data)
            self.survey = self._survey(method)
            self._require_fit(self.data)
        differing = differing_constants(models)
        self.varying = list(dict.fromkeys([*self.survey.moving, *differing]))
        """The tensors beside the trainable ones that lanes may need their own copies of."""
        require_real({name: self.objective.tensors[name] for name in self.varying})
        self.seemingly_constant = [name for name in self.survey.still if name not in differing]
        # A round that changes Python objects could not be run again if one of these moved after all.
        self.still = [] if self.survey.python_state else self.seemingly_constant
        self.objective.carry(self.varying)

    def share_still_buffers(self) -> None:
        """For an engine that notices when one of them moves."""
        self.objective.carry([name for name in self.varying if name not in self.still])

    def read(self, clients: Any, label: str = "Client {}") -> ClientData:
        """More data of the same kind: a test set, or the clients of a later round."""
        with seeded(0, self.device):
            return self._checked(self._read(clients, label))

    def read_round(self, round: int) -> ClientData:
        """Drifting data. What its function draws from the global generators depends on the seed and round."""
        assert self.drift is not None
        with seeded(self._key(round), self.device):
            return self._checked(self._read(self.drift(round), f"Client {{}} in round {round}"))

    def _key(self, round: int) -> int:
        return streams.round_key(self.options.seed, "drift", round)

    def _checked(self, data: ClientData) -> ClientData:
        if data.structure != self.data.structure:
            own, wanted = (", ".join(trees.leaf_names(one.structure)) for one in (data, self.data))
            raise InputError(f"{data.label.format(0)} holds {own}, but the training data holds {wanted}.")
        self._require_labels(data)
        self._require_fit(data)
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

    def _require_fit(self, data: ClientData) -> None:
        """Try rows of each new shape now, so that a misfit is named and does not end a long run."""
        objective = self.objective
        for shapes, client in list(data.row_shapes.items())[:_MOST_TRIAL_CLIENTS]:
            if shapes not in self._tried_shapes:
                self._tried_shapes.add(shapes)
                leaves, (parameters, buffers) = (
                    next(data.walk(self._trial_rows, client)),
                    trial_tensors(objective),
                )
                with refusing_misfits(leaves, f"{data.label.format(client)}: "), torch.enable_grad():
                    objective.bind(
                        [p.requires_grad_(self.survey.differentiates) for p in parameters], buffers
                    )
                    with objective.evaluating(), objective.precision():
                        objective.value(leaves)

    def _trial_batches(self) -> Iterator[list[Tensor]]:
        """A batch from each of the largest clients."""
        sizes = self.data.sizes
        yield next(self.data.walk(self._trial_rows, int(sizes.argmax())))
        for client in np.argsort(-sizes, kind="stable")[1:_MOST_TRIAL_CLIENTS].tolist():
            yield from islice(self.data.walk(self._trial_rows, client), 1)

    def _survey(self, method: Method) -> Survey:
        if not self.closed_form:
            return survey(self.objective, self._trial_batches(), getattr(method, "gradient", None) is None)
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
        sizes = Sizes(
            layout.size * layout.dtype.itemsize, vectors, self.batch, steps, lanes, method.only_descends
        )
        if self.closed_form:
            assert self.objective.convex is not None
            plan = closed_form_plan(self.survey, sizes, self.device, options.mode, options.chunk)
            return ConvexWorker(self.objective.convex, data, method, plan, options.seed)
        return NetworkWorker(self.objective, self.survey, data, method, self._plan(sizes), options.seed)

    def _plan(self, sizes: Sizes) -> Plan:
        options = self.options
        stepwise = self.objective.recurrent and self.survey.obstacle is None
        # Such a trace grows with the sequence, so it is made only when asked for.
        compile = bool(options.compile) if stepwise else options.compile
        rest = sizes, self.device, self.data.uniform, options.mode, options.chunk, compile
        plan = choose_plan(self.survey, *rest)
        if stepwise and options.mode is None and plan.stacked and plan.usual_chunk < _FEWEST_RECURRENT_LANES:
            reason = "a chunk has too few clients to pay for stacking recurrent layers"
            return choose_plan(replace(self.survey, obstacle=reason), *rest)
        return plan

    def label_counts(self) -> np.ndarray | None:
        """Training rows by client and class, where the data is in memory and has one label per row."""
        data = self.data
        if self.classes is None or not isinstance(data, Pool) or self.classes * len(data.sizes) > 2**24:
            return None
        classes = labels.true_classes(self.objective, data.leaves[-1]).cpu().numpy()
        counted = losses.labelled(self.objective.given_loss, torch.from_numpy(classes)).numpy()
        if classes.ndim != 1 or (classes[counted] >= self.classes).any():
            return None
        cells = (np.repeat(np.arange(len(data.sizes)) * self.classes, data.sizes) + classes)[counted]
        return np.bincount(cells, minlength=len(data.sizes) * self.classes).reshape(-1, self.classes)
