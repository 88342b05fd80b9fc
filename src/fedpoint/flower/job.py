"""What a federation is to train. The server and every site build the same job from the same app."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from fedpoint.conditions.compression import Compressor
from fedpoint.data.tables import limits
from fedpoint.engines.checkpoints import fingerprint
from fedpoint.engines.links import Links
from fedpoint.engines.settings import describe, describe_architecture
from fedpoint.engines.simulator.assembly import Assembly
from fedpoint.engines.simulator.evaluation import TrainingLoss
from fedpoint.engines.simulator.options import Options
from fedpoint.engines.simulator.trial_models import ModelSource, starting_models
from fedpoint.errors import InputError, check_count, check_number
from fedpoint.flower.faults import Fault
from fedpoint.methods.protocol import Method, State
from fedpoint.models.layout import named_tensors
from fedpoint.models.losses import Loss
from fedpoint.results.result import Result
from fedpoint.results.storage import StrPath

type Config = Mapping[str, Any]
"""Flower's node config, which a site writes, or its run config, which the operator writes."""
type Json = dict[str, Any]

_SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_FREE_TO_CHANGE = ("rounds", "tolerance", "eval_every", "quorum", "deadline", "patience")
_NOT_SETTINGS = ("out", "model", "data", "test")


@dataclass(frozen=True, kw_only=True)
class BaseJob(ABC):
    """Before the first round each site `introduce`s itself, and the server makes them `agree` on terms.

    The terms are JSON: "convex" says whether the model has closed forms, "carried" names the buffers that
    travel with it, and a kind of job may add its own.
    """

    method: Method
    sites: Sequence[str]
    """The names that the sites are registered under. A site's place here is its client number."""
    rounds: int
    out: StrPath = "runs/federated"
    """The run's folder, on the server. A run there is continued."""
    quorum: int | None = None
    """The fewest replies that make a round. Default: a majority."""
    deadline: float = 600.0
    """The seconds that a site has for a reply."""
    patience: float = 43_200.0
    """The seconds to go on asking for a quorum, before the server stops at its checkpoint."""
    tolerance: float | None = None
    eval_every: int | None = None
    """Default: every round or, with a downlink, only at the end, since it needs the uncompressed model."""
    weights: str = "samples"
    uplink: Compressor | None = None
    downlink: Compressor | None = None
    seed: int = 0

    _OPTIONS: ClassVar[tuple[str, ...]] = ("rounds", "tolerance", "weights", "uplink", "downlink", "seed")

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method):
            raise InputError(f"method must be a method object such as fp.SAVIC(), not {self.method!r}.")
        self._check_sites()
        self.engine_options().check()
        check_number("deadline", self.deadline, above=0)
        check_number("patience", self.patience, above=0)
        if self.quorum is not None:
            check_count("quorum", self.quorum)
            check_number("quorum", self.quorum, most=len(self.sites))
        if self.eval_every is not None:
            check_count("eval_every", self.eval_every)
        elif self.downlink is not None and self.tolerance is not None:
            raise InputError(
                "Checking the tolerance sends the uncompressed model. "
                "With a downlink, say how often: eval_every=."
            )

    def _check_sites(self) -> None:
        if isinstance(self.sites, str) or not isinstance(self.sites, Sequence) or not self.sites:
            raise InputError(f"sites must be a list of names such as ['north', 'south'], not {self.sites!r}.")
        for name in self.sites:
            if not isinstance(name, str) or not _SITE_NAME.fullmatch(name):
                raise InputError(
                    f"A site cannot be called {name!r}. Use up to 64 ASCII letters, digits, - and _, "
                    "starting with a letter or a digit."
                )
        if len({name.lower() for name in self.sites}) < len(self.sites):
            raise InputError(f"Two sites have the same name among {', '.join(self.sites)}. Rename one.")

    @property
    def needed(self) -> int:
        return self.quorum or len(self.sites) // 2 + 1

    @property
    def links(self) -> Links:
        return Links(self.seed, self.uplink, self.downlink, mirror=self.method.mirror)

    def evaluates(self, round: int) -> bool:
        return self.downlink is None if self.eval_every is None else round % self.eval_every == 0

    def engine_options(self, **others: Any) -> Options:
        # A site's process lasts for one message, so compiling would never pay.
        return Options(**{name: getattr(self, name) for name in self._OPTIONS} | others, compile=False)

    def settings(self) -> Json:
        names = (field.name for field in fields(self) if field.name not in _NOT_SETTINGS)
        return dict(describe({name: getattr(self, name) for name in names} | {"quorum": self.needed}))

    def identity(self) -> Json:
        """What must stay the same for a checkpoint to be continued."""
        return {name: value for name, value in self.settings().items() if name not in _FREE_TO_CHANGE}

    def assemble(self, config: Config, name: str, terms: Json) -> Assembly:
        """A site's rows, as a federation of one client."""
        train, test = self.read(config, name, terms)
        options = self.engine_options(test=test, device=config.get("device"))
        if test is None:
            options.metrics = {
                name: metric
                for name, metric in (options.metrics or {}).items()
                if isinstance(metric, TrainingLoss)
            }
        assembly = Assembly([self.start(terms)], [train], self.method, options)
        if assembly.data.sizes[0] < limits.FEW_ROWS:
            raise Fault("few rows")
        return assembly

    @abstractmethod
    def introduce(self, config: Config, name: str) -> Json:
        """At a site: its training "rows", and what else the terms rest on."""

    @abstractmethod
    def check_introduction(self, introduction: Json) -> None:
        """On the server: raise if one site's introduction is of no use."""

    @abstractmethod
    def agree(self, introductions: Sequence[Json]) -> Json:
        """On the server: the terms."""

    @abstractmethod
    def start(self, terms: Json) -> nn.Module:
        """The model before training."""

    @abstractmethod
    def read(self, config: Config, name: str, terms: Json) -> tuple[Any, Any]:
        """At a site: its training data, and its test data or None."""

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The history's columns that sites measure."""

    def tally(self, model: nn.Module, test: Any, terms: Json) -> State:
        """Further sums over a site's test data, for the last model. Without test data, zeros."""
        return {}

    def annotate(self, result: Result, terms: Json, tally: State) -> None:
        """Add to the result's notes. `tally` is the sum over the sites."""
        numbered = ", ".join(f"{number} is {name}" for number, name in enumerate(self.sites))
        result.notes["remarks"].append(f"Client {numbered}.")


@dataclass(frozen=True, kw_only=True)
class Job(BaseJob):
    """Any model, on data that each site loads itself. Arguments that `simulate` has too mean the same.

    >>> Job(model=Net, method=SAVIC(), data=lambda site: load(site["data"]), sites=["a", "b"], rounds=50)
    """

    model: ModelSource
    """A function that makes the model."""
    data: Callable[[Config], Any]
    """From a site's node config to its training data: `(x, y)`, a dict of tensors or a Dataset."""
    test: Callable[[Config], Any] | None = None
    """Likewise for its test data. It may give None."""
    loss: Loss | None = None
    objective: Callable[[nn.Module, Any], torch.Tensor] | None = None
    metrics: Mapping[str, Any] | None = None
    """Each is measured at each site, and averaged by test rows."""
    precision: str | None = None

    _OPTIONS: ClassVar[tuple[str, ...]] = (*BaseJob._OPTIONS, "loss", "objective", "metrics", "precision")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("data", "test")[: 1 + (self.test is not None)]:
            if not callable(getattr(self, name)):
                raise InputError(
                    f"{name} must be a function from a site's node config to its rows, so that only that "
                    "site ever loads them."
                )

    def identity(self) -> Json:
        model = self.start({})
        frozen = fingerprint(frozen_weights(model))
        return super().identity() | {"architecture": describe_architecture(model), "frozen weights": frozen}

    def introduce(self, config: Config, name: str) -> Json:
        assembly = self.assemble(config, name, {})
        return {
            "rows": int(assembly.data.sizes[0]),
            "convex": assembly.closed_form,
            "carried": assembly.objective.carried_names,
            "constants": _sketch(assembly.models[0]),
        }

    def check_introduction(self, introduction: Json) -> None:
        model = self.start({})
        own, theirs = np.array(_sketch(model)), np.array(introduction["constants"], float)
        # Machines differ in the last bits of what they compute, such as a table of sines.
        alike = own.shape == theirs.shape and (abs(own - theirs) <= 1e-4 * own[..., :1]).all()
        if not alike or not set(introduction["carried"]) <= dict(model.named_buffers()).keys():
            raise Fault("other model")
        if not isinstance(introduction["convex"], bool):
            raise Fault("malformed")

    def agree(self, introductions: Sequence[Json]) -> Json:
        moving = {name for introduction in introductions for name in introduction["carried"]}
        return {
            "convex": all(introduction["convex"] for introduction in introductions),
            "carried": [name for name in named_tensors(self.start({})) if name in moving],
        }

    def start(self, terms: Json) -> nn.Module:
        return starting_models(self.model, 1, self.seed, torch.device("cpu"))[0]

    def read(self, config: Config, name: str, terms: Json) -> tuple[Any, Any]:
        return self.data(config), self.test and self.test(config)

    @property
    def columns(self) -> list[str]:
        return [*["test_loss", "test_accuracy"] * (self.test is not None), *(self.metrics or {})]


def frozen_weights(model: nn.Module) -> list[torch.Tensor]:
    return [parameter for parameter in model.parameters() if not parameter.requires_grad]


def _sketch(model: nn.Module) -> list[list[float]]:
    """Two sums for each tensor that does not train. Those do not travel, so each site must build the same."""
    constants = (tensor for tensor in named_tensors(model).values() if not tensor.requires_grad)
    finite = (tensor.double().nan_to_num(0, 0, 0) for tensor in constants)
    return [[float(tensor.abs().sum()), float(tensor.sum())] for tensor in finite]
