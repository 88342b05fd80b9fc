"""Self-contained HTML pages for a run and for a comparison."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from fedpoint.report import charts, words
from fedpoint.report.clients import client_section
from fedpoint.report.curves import BAND, final_values, metric_columns, quantiles_of
from fedpoint.report.notes import Notes, TableNotes
from fedpoint.report.plots import line_style, named_runs, shared_metrics
from fedpoint.report.privacy import SMALLEST_GROUP, merged_bins

_MOST_CHARTS = 12
_MOST_COEFFICIENTS = 60
_MOST_TABLE_ROWS = 500


@dataclass
class Run:
    """What the page of a run shows. The fields are those of a result."""

    history: pd.DataFrame
    stops: Sequence[str]
    settings: Mapping[str, Any] = field(default_factory=dict)
    execution: str = ""
    drops: pd.DataFrame | None = None
    per_client: pd.DataFrame | None = None
    label_counts: pd.DataFrame | None = None
    certificates: Sequence[float] | None = None
    guarantee: pd.DataFrame | None = None
    delta: float = 0.01
    no_guarantee: str | None = None
    """Why there is no guarantee."""
    notes: Notes = field(default_factory=Notes)
    versions: Mapping[str, str] = field(default_factory=dict)


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("fedpoint.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": words.number, "counted": words.counted, "size": words.size}
    environment.globals |= {"smallest_group": SMALLEST_GROUP, "band": f"{BAND[0]:.0%} to {BAND[1]:.0%}"}
    return environment


def _render(template: str, title: str, notes: Notes, **content: Any) -> str:
    return (
        _templates()
        .get_template(template)
        .render(
            title=notes.get("title") or title,
            remarks=notes.get("remarks", []),
            command=shlex.join(map(str, notes.get("command", []))),
            rules=notes.get("table", {}).get("rules", []),
            **content,
        )
    )


def run_page(run: Run) -> str:
    table = run.notes.get("table", {})
    few_test_rows = 0 < _test_rows(run, table) < SMALLEST_GROUP
    history = run.history
    if few_test_rows:
        history = history.drop(columns=list(set(metric_columns(history)) - {"train_loss", "distance"}))
    finals = final_values(history)
    clients = client_section(run.per_client, run.label_counts, table)
    certificate = _certificate(run)
    guarantee = _guarantee(run)
    cost = _cost(history)
    tiles = _metric_tiles(finals)
    if not few_test_rows:
        tiles[1:1] = [(name, words.number(value), "") for name, value in table.get("metrics", {}).items()]
    if certificate:
        name = "Certificate" if len(run.stops) == 1 else "Certificate, trial 0"
        tiles.append((name, certificate["first"], "at most this far from the optimum"))
    if cost:
        tiles.append(("Communication", words.size(cost["up"] + cost["down"]), "both ways, per trial"))
    return _render(
        "run.html",
        f"Predicting {table['target']}" if "target" in table else "Federated training run",
        run.notes,
        run=run,
        outcome=_outcome(run, finals),
        troubled="diverged" in run.stops,
        few_test_rows=few_test_rows,
        tiles=tiles,
        curves=[
            (
                words.title(y),
                charts.curves({"": history}, y, guarantee=run.guarantee if y == "distance" else None),
            )
            for y in finals.columns[:_MOST_CHARTS]
        ],
        certificate=certificate,
        guarantee=guarantee,
        table=table,
        calibration=charts.calibration(bins) if (bins := merged_bins(table.get("calibration", []))) else None,
        coefficients=_coefficients(table),
        clients=clients,
        cost=cost,
        cost_chart=_cost_chart(history, finals.columns) if cost else None,
        settings=list(words.settings_rows(run.settings)),
    )


def _test_rows(run: Run, table: TableNotes) -> int:
    if run.per_client is not None and "test_rows" in run.per_client:
        return int(run.per_client["test_rows"].sum())
    return table.get("test_rows", 0)


def _outcome(run: Run, finals: pd.DataFrame) -> list[str]:
    rounds = int(run.history["round"].to_numpy().max(initial=0))
    length = words.counted(rounds, "round")
    stops = Counter(run.stops)
    if len(run.stops) > 1:
        verbs = {"converged": "converged", "rounds": f"ran {length}", "diverged": "diverged"}
        fates = ", ".join(f"{count:,} {verbs.get(stop, stop)}" for stop, count in stops.most_common())
        trials = words.counted(len(run.stops), "trial")
        alike = f"All {trials} {verbs.get(run.stops[0], run.stops[0])}."
        sentences = [alike if len(stops) == 1 else f"Of {trials}, {fates}."]
    else:
        verbs = {"converged": "converged after", "diverged": "diverged and stopped after"}
        sentences = [f"Training {verbs.get(run.stops[0], 'ran for')} {length}."]
    if "diverged" in stops:
        sentences.append("A trial that diverges keeps its last good model. A smaller step size may help.")
    elif rounds == 0 and "converged" not in stops:
        sentences = ["No round was run, so this is the model at its start."]
    elif "rounds" in stops and run.settings.get("tolerance"):
        which = "It" if len(run.stops) == 1 else words.counted(stops["rounds"], "trial")
        sentences.append(f"{which} did not reach the tolerance of {words.number(run.settings['tolerance'])}.")
    if set(stops) == {"converged"} and (certificate := _certificate(run)):
        goal = "the fit on the pooled data" if certificate["pooled"] else "the optimum"
        sentences.append(
            f"The parameters are within {certificate['worst'] or certificate['first']} of {goal}."
        )
    if "test_accuracy" in finals and math.isfinite(accuracy := finals["test_accuracy"].median()):
        whose = "the model" if len(run.stops) == 1 else "the median trial's model"
        sentences.append(f"On the test data, {whose} is right {accuracy:.1%} of the time.")
    if run.drops is not None and len(run.drops):
        names = run.notes.get("table", {}).get("clients")
        culprits = run.drops["client"].value_counts().index
        named = ", ".join(str(names[client] if names else client) for client in culprits[:5])
        more = f" and {len(culprits) - 5:,} more" if len(culprits) > 5 else ""
        sentences.append(
            f"Left out{'' if 'reason' in run.drops else ' for not being finite'}: "
            f"{words.counted(len(run.drops), 'update')}, "
            f"from {'client' if len(culprits) == 1 else 'clients'} {named}{more}."
        )
    return sentences


def _metric_tiles(finals: pd.DataFrame) -> list[tuple[str, str, str]]:
    tiles = []
    for column in sorted(finals.columns[:_MOST_CHARTS], key=lambda name: name != "test_accuracy"):
        values = finals[column].to_numpy(float, na_value=np.nan)
        low, median, high = (
            words.metric(column, value) for value in quantiles_of(values[None], [BAND[0], 0.5, BAND[1]])[:, 0]
        )
        if median != words.MISSING:
            tiles.append((words.title(column), median, f"median; {low} to {high}" if len(values) > 1 else ""))
    return tiles


def _certificate(run: Run) -> dict[str, Any] | None:
    if run.certificates is None or not math.isfinite(run.certificates[0]):
        return None
    worst = np.max(run.certificates)
    return {
        "first": words.upper_bound(run.certificates[0]),
        "worst": words.upper_bound(worst) if len(run.certificates) > 1 and math.isfinite(worst) else None,
        "pooled": run.settings.get("weights", "samples") == "samples",
    }


def _guarantee(run: Run) -> dict[str, Any] | None:
    if run.guarantee is None or run.guarantee.empty:
        return None
    last = run.guarantee[run.guarantee["round"] <= run.history["round"].max()].iloc[-1]
    if not math.isfinite(last["quantile"]):
        return None
    return {
        "round": int(last["round"]),
        "rms": words.upper_bound(last["rms"]),
        "quantile": words.upper_bound(last["quantile"]),
        "confidence": f"{100 * (1 - run.delta):g}%",
        "name": last.get("bound"),
        "early": set(run.stops) != {"rounds"},
    }


def _cost(history: pd.DataFrame) -> dict[str, float] | None:
    """The median trial's totals, if it sent anything."""
    totals = history.reindex(columns=["bytes_up", "bytes_down", "seconds", "clients"]).assign(
        rounds=history["round"] > 0
    )
    up, down, seconds, updates, rounds = totals.groupby(history["trial"]).sum().median()
    if not up + down > 0:
        return None
    return {"up": up, "down": down, "seconds": seconds, "rounds": max(rounds, 1), "updates": round(updates)}


def _cost_chart(history: pd.DataFrame, columns: pd.Index) -> tuple[str, str] | None:
    for y in ("test_accuracy", "distance", "test_loss", "train_loss"):
        if y in columns and "bytes_up" in history and "bytes_down" in history:
            return f"{words.title(y)} by bytes sent", charts.curves({"": history}, y, "bytes")
    return None


def _coefficients(table: TableNotes) -> dict[str, Any] | None:
    given = table.get("coefficients", [])
    public = [each for each in given if each.get("rows", SMALLEST_GROUP) >= SMALLEST_GROUP]
    if not public:
        return None
    strengths = np.nan_to_num(np.array([each.get("standardized", each["value"]) for each in public], float))
    strongest = np.abs(strengths).max() or 1
    order = np.argsort(-np.abs(strengths), kind="stable")[:_MOST_COEFFICIENTS]
    return {
        "lines": [(public[position], strengths[position] / strongest) for position in order],
        "count": len(public),
        "hides": len(public) < len(given),
        "labelled": any("label" in each for each in public),
    }


def comparison_page(history: pd.DataFrame, table: pd.DataFrame, notes: Notes | None = None) -> str:
    """The page for a history with a `method` column, and a summary table that is shown as it is."""
    runs = named_runs(history)
    sent = {"bytes_up", "bytes_down"} <= set(history) and history["bytes_up"].sum() > 0
    if table.index.name is not None or not pd.api.types.is_integer_dtype(table.index):
        table = table.reset_index(names=[name or "" for name in table.index.names], allow_duplicates=True)
    columns = [str(column) for column in table.columns]
    return _render(
        "comparison.html",
        "Comparison of methods",
        notes or {},
        legend=[(name, *line_style(position)) for position, name in enumerate(runs)],
        trials=history["trial"].nunique(),
        columns=columns,
        lines=[
            [words.metric(column, value) for column, value in zip(columns, line, strict=True)]
            for line in table.head(_MOST_TABLE_ROWS).itertuples(index=False, name=None)
        ],
        unlisted=max(len(table) - _MOST_TABLE_ROWS, 0),
        curves=[
            (f"{words.title(y)} by {x}", charts.curves(runs, y, x))
            for y in shared_metrics(runs)[: _MOST_CHARTS // 2]
            for x in ["round", "bytes"][: 1 + bool(sent)]
        ],
    )
