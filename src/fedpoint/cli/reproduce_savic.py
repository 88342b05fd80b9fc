"""`fedpoint reproduce savic`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fedpoint.cli import output
from fedpoint.cli.options import Device, Seed
from fedpoint.errors import InputError
lazy from fedpoint.experiments.savic import Experiment, Plan
lazy from fedpoint.experiments.savic_results import Runs

_FULL: dict[str, Any] = {"data": "cifar10", "rounds": 50, "trials": 1, "batch_size": 256}
_QUICK: dict[str, Any] = {"data": "digits", "rounds": 20, "trials": 3, "batch_size": 16}


def _count(help: str) -> Any:
    return Option(metavar="N", help=help)


def savic(
    context: typer.Context,
    quick: Annotated[bool, Option("--quick", help="A small network on digits, with no download.")] = False,
    data: Annotated[
        str | None, Option(metavar="PATH", help="A folder or archive of CIFAR-10. Default: a download.")
    ] = None,
    rounds: Annotated[int | None, _count("Default: 50, or 20 with --quick.")] = None,
    trials: Annotated[int | None, _count("Default: 1, or 3 with --quick.")] = None,
    batch_size: Annotated[int | None, _count("Default: 256, or 16 with --quick.")] = None,
    level: Annotated[
        list[int] | None, _count("Percent of the main class. Repeatable. Default: 30, 50 and 70.")
    ] = None,
    variant: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="sgd, adam-global, adam-local, oasis-global or oasis-local. Repeatable. Default: all.",
        ),
    ] = None,
    grid: Annotated[
        list[str] | None,
        Option(metavar="NAME=X,...", help="A variant's step sizes, in place of the search. Repeatable."),
    ] = None,
    tune_level: Annotated[int | None, _count("Choose all step sizes at this level.")] = None,
    tune_rounds: Annotated[int | None, _count("Choose step sizes after this many rounds.")] = None,
    precision: Annotated[str | None, Option(metavar="bf16", help="Faster on a GPU.")] = None,
    checkpoints: Annotated[bool, Option(help="Without them, an unfinished run starts over.")] = True,
    redraw: Annotated[bool, Option("--redraw", help="Run nothing: draw from the runs.csv in --out.")] = False,
    seed: Seed = 0,
    device: Device = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Results there are continued. Default: runs/savic or runs/savic-quick."),
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Figure 1 of the SAVIC paper: SGD beside Adam and OASIS with local and global scaling."""
    runs = Runs(out or Path("runs", "savic-quick" if quick else "savic"))
    with output.working():
        if not redraw:
            given = {"data": data, "rounds": rounds, "trials": trials, "batch_size": batch_size}
            parts: dict[str, Any] = given | {"levels": level, "variants": variant}
            plan = Plan(
                **(_QUICK if quick else _FULL)
                | {name: v for name, v in parts.items() if v not in (None, [])},
                quick=quick,
                grids=parse_grids(grid),
                tune_level=tune_level,
                tune_rounds=tune_rounds,
                seed=seed,
                device=device,
                precision=precision,
                checkpoints=checkpoints,
            )
            try:
                Experiment(plan, runs, output.note).complete()
            except KeyboardInterrupt:
                output.note(f"Interrupted. To continue: {shlex.join(output.typed_command(context))}")
                raise typer.Exit(130) from None
        summary, figure = runs.summary(), runs.draw()
    lines = [*summary.to_string(index=False, float_format="{:.3g}".format).splitlines(), f"Figure: {figure}"]
    if summary["at_edge"].any():
        lines.append("A step size at the edge of its grid may not be the best. Widen that --grid.")
    output.answer(
        as_json, {"results": summary.to_dict("records"), "out": runs.folder, "figure": figure}, lines
    )


def parse_grids(texts: list[str] | None) -> dict[str, list[float]]:
    grids = {}
    for text in texts or ():
        name, _, values = text.partition("=")
        try:
            grids[name] = [float(value) for value in values.split(",")]
        except ValueError:
            raise InputError(f"--grid must be like sgd=0.01,0.03, not {text!r}.") from None
    return grids
