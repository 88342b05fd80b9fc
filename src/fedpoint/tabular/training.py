"""Fitting a regularized linear model to tables."""

from dataclasses import asdict
from typing import Any

from fedpoint.data.partition import Scheme
from fedpoint.data.tables import Encoding, TableOptions
from fedpoint.data.tables.reading import StrPath
from fedpoint.models.convex import ConvexModel, Logistic, Ridge, Softmax
from fedpoint.results.result import Result
from fedpoint.tabular.evaluation import assess
from fedpoint.tabular.federation import Federation, prepare
from fedpoint.tabular.notes import table_notes
lazy from fedpoint.engines.simulator.simulation import simulate
lazy from fedpoint.methods.lbfgs import LBFGS

ROUNDS = 1_000
TOLERANCE = 1e-4


def convex_model(encoding: Encoding) -> ConvexModel:
    """Logistic, Softmax or Ridge, as the task asks."""
    if encoding["task"] == "multiclass":
        return Softmax(encoding["features"], len(encoding["target"]["keys"]), l2=encoding["l2"])
    return (Logistic if encoding["task"] == "binary" else Ridge)(encoding["features"], l2=encoding["l2"])


def fit(
    data: StrPath,
    *,
    test: StrPath | None = None,
    clients: int | None = None,
    scheme: Scheme | None = None,
    method: Any = None,
    rounds: int = ROUNDS,
    tolerance: float | None = TOLERANCE,
    seed: int = 0,
    checkpoint: StrPath | None = None,
    **options: Any,
) -> Result:
    """Train on a file or a folder until the model is within `tolerance` of the pooled fit.

    `options` are the fields of `TableOptions`: `fit("visits.csv", target="readmitted", group="patient")`.
    For another model or other conditions, call `prepare`, `fp.simulate` and `describe`.
    """
    federation = prepare(data, TableOptions(**options), test=test, clients=clients, scheme=scheme, seed=seed)
    result = simulate(
        convex_model(federation.encoding),
        federation.clients,
        method or LBFGS(),
        rounds=rounds,
        test=federation.test,
        tolerance=tolerance,
        seed=seed,
        checkpoint=checkpoint,
    )
    describe(result, federation)
    return result


def describe(result: Result, federation: Federation) -> None:
    """Put in the result's notes what `predict` and the report need."""
    encoding, sets = federation.encoding, federation.test_sets
    total, figures = assess(result.model, sets, encoding) if sets else (None, None)
    result.notes |= {
        "table": table_notes(result.model, encoding, federation.names, total, federation.rules, figures),
        "encoding": encoding,
        "options": asdict(federation.options),
        "split": federation.split,
    }
