"""fedpoint compare."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
lazy import numpy as np
lazy import torch

import fedpoint as fp
from fedpoint.cli import output
from fedpoint.cli.methods import METHODS, method_name
from fedpoint.cli.options import DataOptions, Device, Seed, StepOptions, expand, flag, given
from fedpoint.errors import InputError, check_count, check_number
lazy from fedpoint.cli.problem import load_problem
lazy from fedpoint.comparison.grids import arguments
lazy from fedpoint.comparison.outcome import check_free
lazy from fedpoint.results.folder import fresh_folder

_FOR_NETWORKS, _FOR_LINEAR_MODELS = "fedavg,fedadam,savic", "fedavg,scaffold,auto,lbfgs"
_AROUND_THE_DEFAULT = (0.1, 0.3, 1, 3, 10, 30)
_ROWS_PER_HELD_OUT = 10


@expand
def compare(
    context: typer.Context,
    data: DataOptions,
    method: Annotated[
        list[str] | None,
        Option(
            "--method",
            "--methods",
            metavar="NAME,...",
            help=f"Of {', '.join(METHODS)}. Default: {_FOR_NETWORKS}; "
            f"{_FOR_LINEAR_MODELS} for a linear model.",
        ),
    ] = None,
    grid: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=X,...",
            help="Values to try, as in lr=0.01,0.1 or savic.lr=1e-3,1e-2. Repeatable. "
            "Default: six step sizes from 0.1 to 30 times each method's own, unless --lr is given.",
        ),
    ] = None,
    steps: StepOptions = StepOptions(),  # noqa: B008
    rounds: Annotated[int, Option(metavar="N", help="Of every run.")] = 30,
    trials: Annotated[int, Option(metavar="N", help="Seeds for every setting.")] = 3,
    cohort: Annotated[int | None, Option(metavar="N", help="Clients per round. Default: all.")] = None,
    select: Annotated[str, Option(metavar="NAME", help="Choose by validation loss or accuracy.")] = "loss",
    reach: Annotated[
        float | None,
        Option(metavar="X", help="Count rounds and bytes to this test accuracy (loss, for a regression)."),
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the tables and the report. Default: a new one in runs/.")
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Tune several methods on the same cohorts and batches, and compare them on the test data.

    DATA is as for train. A tenth of each client's rows is held out to choose the settings.
    """
    names = [method_name(name.strip()) for text in method or () for name in text.split(",")]
    check_count("--rounds", rounds)
    check_count("--trials", trials)
    with output.working():
        problem = load_problem(data, seed)
        folder = out or fresh_folder(f"{problem.name}-comparison")
        check_free(folder)
        if reach is not None:
            regression = problem.federation and not problem.federation.encoding["target"].get("keys")
            check_number("--reach", reach, least=0, most=None if regression else 1)
        methods = _methods(
            names or (_FOR_LINEAR_MODELS if problem.convex else _FOR_NETWORKS).split(","), steps
        )
        values = _grid(grid or [], methods, steps)
        clients, validation = _hold_out(problem.clients, seed) if values else (problem.clients, None)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Widen the grid")  # The remarks say so.
            comparison = fp.compare(
                problem.model,
                clients,
                methods,
                rounds=rounds,
                trials=trials,
                grid=values,
                validation=validation,
                test=problem.test,
                select=select if values else "loss",
                loss=problem.loss,
                participation=None if cohort is None else fp.Cohort(cohort),
                seed=seed,
                device=device,
            )
        comparison.notes = {
            "title": f"Methods compared on {problem.name}",
            "command": output.repeating(output.typed_command(context)),
        }
        comparison.save(folder, reach)
    table, report = comparison.table(reach), folder / "report.html"
    shown = table.rename_axis(None).rename(columns=lambda name: name.removeprefix(f"{comparison.metric}_"))
    lines = shown.to_string(float_format="{:.4g}".format, na_rep="-").splitlines()
    fields = {"metric": comparison.metric, "table": table.reset_index().to_dict("records")}
    output.answer(
        as_json,
        fields | {"remarks": comparison.remarks, "out": folder, "report": report},
        [*problem.lines, "", *lines, "", *comparison.remarks, f"Report: {report}"],
    )


def _methods(names: list[str], steps: StepOptions) -> dict[str, Any]:
    """Each option goes to the methods that have it."""
    settings, methods = given(steps), {}
    for title in (METHODS[name] for name in names):
        recipe = getattr(fp, title)
        methods[title] = recipe(**{key: settings[key] for key in settings if key in arguments(recipe)})
    for key in settings:
        if not any(key in arguments(method) for method in methods.values()):
            raise InputError(f"None of {', '.join(methods)} has {flag(key)}. Leave it out.")
    return methods


def _grid(texts: list[str], methods: dict[str, Any], steps: StepOptions) -> dict[str, Any]:
    grid: dict[str, Any] = {}
    for text in texts:
        place, _, values = text.partition("=")
        name, _, key = place.rpartition(".")
        if not key or not values:
            raise InputError(f"--grid must be like lr=0.01,0.1 or savic.lr=1e-3,1e-2, not {text!r}.")
        owner = grid.setdefault(METHODS[method_name(name)], {}) if name else grid
        owner[key.replace("-", "_")] = [_value(word.strip()) for word in values.split(",")]
    for title, method in methods.items():
        if steps.lr is None and "lr" not in grid and (lr := getattr(method, "lr", None)):
            grid.setdefault(title, {}).setdefault("lr", [float(f"{lr * k:.3g}") for k in _AROUND_THE_DEFAULT])
    return grid


def _value(word: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(word)
    return {"true": True, "false": False}.get(word.lower(), word)


def _hold_out(clients: list[Any], seed: int) -> tuple[list[Any], Any]:
    """The clients without a random tenth of their rows, and those rows as one set."""
    sizes = [len(y) for _, y in clients]
    random, kept, held = np.random.default_rng(seed), [], []
    # Counting on from client to client gives small clients their share too.
    for client, size, first in zip(clients, sizes, np.cumsum([0, *sizes]), strict=False):
        out = torch.from_numpy(((first + random.permutation(size)) % _ROWS_PER_HELD_OUT == 0) & (size > 1))
        kept.append(tuple(torch.as_tensor(part)[~out] for part in client))
        held.append([torch.as_tensor(part)[out] for part in client])
    x, y = map(torch.cat, zip(*held, strict=True))
    return kept, (x, y) if len(y) else None
