"""From the shared options to a model, clients and test data. Import it inside a command: it loads PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import fedpoint as fp
from fedpoint import tabular
from fedpoint.cli import models
from fedpoint.cli.options import DataOptions, flag, given
from fedpoint.data.partition import Scheme
from fedpoint.data.tables import holds_tables
from fedpoint.data.tables.encoding import default_l2
from fedpoint.errors import InputError, check_count, check_number
from fedpoint.tabular.federation import SIMULATED_CLIENTS
from fedpoint.tabular.notes import task_sentence

_DEFAULT_SPLIT = "dirichlet:0.3"


@dataclass(frozen=True)
class Problem:
    """Its `model`, `clients`, `test` and `loss` are the arguments of `fp.simulate`."""

    name: str
    """The data's name, fit for a folder's."""
    model: nn.Module | Callable[[], nn.Module]
    model_name: str
    clients: list[Any]
    test: Any
    loss: Callable[[Tensor, Tensor], Tensor] | None
    lines: list[str]
    """What was read and what was chosen, to show the user."""
    federation: tabular.Federation | None = None
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def convex(self) -> bool:
        return self.model_name in models.LINEAR

    @property
    def suggested_steps(self) -> dict[str, int]:
        """The methods' own 18 steps of 32 rows see little of a large client, and an MLP can afford more."""
        mean_rows = sum(len(y) for _, y in self.clients) / len(self.clients)
        return (
            {"local_steps": 50, "batch_size": 128} if self.model_name == "mlp" and mean_rows >= 2_000 else {}
        )

    def describe(self, result: fp.Result) -> None:
        """Put in the result's notes what the report and `predict` need."""
        result.notes |= self.notes | {"model": self.model_name}
        if self.federation:
            tabular.describe(result, self.federation)


def load_problem(options: DataOptions, seed: int, default_model: str | None = None) -> Problem:
    check_count("--seed", seed, least=0)
    if options.clients is not None:
        check_count("--clients", options.clients)
    if options.l2 is not None:
        check_number("--l2", options.l2, above=0)
    model_name = options.model or default_model
    if model_name:
        model_name = model_name if ":" in model_name else model_name.lower()
        models.check_name(model_name)
    scheme = parse_split(options.split) if options.split else None
    is_table = holds_tables(options.data) or (
        options.columns.target and options.data not in fp.datasets.NAMES
    )
    return (_table if is_table else _data_set)(options, model_name, scheme, seed)


def parse_split(text: str) -> Scheme:
    name, _, number = text.partition(":")
    try:
        match name.lower().replace("-", "").replace("_", ""):
            case "iid" if not number:
                return fp.IID()
            case "dirichlet":
                return fp.Dirichlet(float(number))
            case "shards":
                return fp.Shards(int(number))
            case "mainclass":
                return fp.MainClass(float(number))
    except InputError as error:
        raise InputError(f"--split {text}: {error}") from None
    except ValueError:
        pass
    raise InputError(f"--split must be like iid, dirichlet:0.3, shards:2 or main-class:0.5, not {text!r}.")


def _table(options: DataOptions, model_name: str | None, scheme: Scheme | None, seed: int) -> Problem:
    if options.columns.target is None:
        raise InputError(f"{options.data} is a table. Name the column to predict with --target.")
    if options.image_size is not None:
        raise InputError(f"--image-size is for images, and {options.data} is a table.")
    model_name = model_name or "linear"
    _check_l2(options, model_name)
    settings = tabular.TableOptions(**given(options.columns), **given(options.files), l2=options.l2)
    federation = tabular.prepare(
        options.data, settings, test=options.test, clients=options.clients, scheme=scheme, seed=seed
    )
    encoding = federation.encoding
    classes = len(encoding["target"].get("keys", ())) or None
    model = _model(model_name, (encoding["features"],), classes, encoding["l2"])
    convex = model_name in models.LINEAR
    lines = [
        task_sentence(encoding),
        _sizes(federation.clients, federation.test_sets)
        + f" {len(encoding['columns']):,} columns give {encoding['features']:,} features.",
        *federation.rules,
        *encoding["rules"],
    ]
    loss = None if convex or classes else _half_squared_error
    title = f"Predicting {encoding['target']['name']} from {Path(options.data).resolve().name}"
    return Problem(
        _stem(options.data),
        model,
        model_name,
        federation.clients,
        federation.test,
        loss,
        lines,
        federation,
        {"title": title},
    )


def _data_set(options: DataOptions, model_name: str | None, scheme: Scheme | None, seed: int) -> Problem:
    if misplaced := [*given(options.columns), *given(options.files), *["test"] * bool(options.test)]:
        raise InputError(f"{flag(misplaced[0])} is for tables, and {options.data} is none.")
    splits = fp.datasets.load(options.data, seed, size=options.image_size)
    (x, y), (x_test, y_test), classes = splits
    model_name = model_name or ("cnn" if x.ndim == 4 and x.shape[1] == 3 and min(x.shape[2:]) >= 6 else "mlp")
    _check_l2(options, model_name)
    if model_name in models.LINEAR:
        x, x_test = x.flatten(1), x_test.flatten(1)
    model = _model(model_name, tuple(x.shape[1:]), len(classes), options.l2 or default_l2(len(x)))
    split = options.split or _DEFAULT_SPLIT
    clients = fp.partition(
        (x, y), options.clients or SIMULATED_CLIENTS, scheme or parse_split(split), seed=seed
    )
    name = _stem(options.data)
    lines = [
        f"Classification of {name} into {len(classes):,} classes, split by {split}.",
        _sizes(clients, [(x_test, y_test)]),
    ]
    notes = {
        "title": f"Classifying {name}",
        "classes": classes,
        "inputs": {"mean": splits.mean.tolist(), "std": splits.std.tolist()},
    }
    return Problem(name, model, model_name, clients, (x_test, y_test), None, lines, notes=notes)


def _model(name: str, shape: tuple[int, ...], classes: int | None, l2: float) -> Any:
    if name in models.LINEAR:
        return models.linear_model(name, math.prod(shape), classes, l2)
    return models.network(name, shape, classes or 1)


def _check_l2(options: DataOptions, model_name: str) -> None:
    if options.l2 is not None and model_name not in models.LINEAR:
        raise InputError("--l2 is for linear models. For a network, use --weight-decay.")


def _half_squared_error(output: Tensor, target: Tensor) -> Tensor:
    return (output.reshape(target.shape) - target).square().mean() / 2


def _sizes(clients: list[Any], test_sets: list[Any]) -> str:
    train, test = (sum(len(y) for _, y in sets) for sets in (clients, test_sets))
    holders = f"{len(clients):,} clients" if len(clients) > 1 else "one client"
    return f"{train:,} training rows at {holders}, and {test:,} test rows."


def _stem(data: str) -> str:
    stem = Path(data).resolve().name.partition(".")[0][:40]
    return "".join(letter if letter.isalnum() else "-" for letter in stem).strip("-") or "run"
