"""fedpoint train."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import fedpoint as fp
from fedpoint.cli import output
from fedpoint.cli.methods import EXACT, METHODS, build_method, method_name
from fedpoint.cli.options import DataOptions, Device, Seed, StepOptions, expand
from fedpoint.errors import InputError, check_count
lazy from fedpoint.cli.problem import Problem, load_problem
lazy from fedpoint.report.words import upper_bound
lazy from fedpoint.results.folder import fresh_folder

_STOCHASTIC_ROUNDS = 50


@expand
def train(
    context: typer.Context,
    data: DataOptions,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=f"{', '.join(METHODS)}. Default: lbfgs for a linear model, else savic."
        ),
    ] = None,
    steps: StepOptions = StepOptions(),  # noqa: B008
    rounds: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Default: 50; up to 1,000 for lbfgs, auto and fedgd on a linear model."
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="X", help="Stop at this certificate. Default: 1e-4 for lbfgs, auto and fedgd."),
    ] = None,
    cohort: Annotated[int | None, typer.Option(metavar="N", help="Clients per round. Default: all.")] = None,
    trials: Annotated[int, typer.Option(metavar="N", help="Independent repeats, run together.")] = 1,
    seed: Seed = 0,
    device: Device = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The run's folder. A run there is continued. Default: a new one in runs/."
        ),
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Train a model across clients, and write a run folder with a report.

    DATA is a table (CSV, TSV, Parquet, xlsx), a folder with a table per site, a folder or archive of images,
    an .npz file, or one of digits, fashion-mnist and cifar10.
    """
    name = method and method_name(method)
    if rounds is not None:
        check_count("--rounds", rounds)
    command = output.typed_command(context)
    with output.working():
        problem = load_problem(data, seed)
        name = name or (("fedgd" if cohort else "lbfgs") if problem.convex else "savic")
        exact = problem.convex and name in EXACT
        folder = out or fresh_folder(problem.name)
        try:
            result = fp.simulate(
                problem.model,
                problem.clients,
                build_method(name, steps, problem.suggested_steps),
                rounds=rounds or (fp.tabular.ROUNDS if exact else _STOCHASTIC_ROUNDS),
                loss=problem.loss,
                test=problem.test,
                participation=None if cohort is None else fp.Cohort(cohort),
                tolerance=fp.tabular.TOLERANCE if exact and tolerance is None else tolerance,
                trials=trials,
                seed=seed,
                device=device,
                checkpoint=folder,
            )
            problem.describe(result)
            result.notes["command"] = output.repeating(command)
            result.save(folder)
        except KeyboardInterrupt:
            again = command if out else [*command, "--out", str(folder)]
            output.note(f"Interrupted. To continue: {shlex.join(again)}")
            raise typer.Exit(output.INTERRUPTED) from None
    fields = _fields(result, problem, METHODS[name], folder)
    output.answer(as_json, fields, [*problem.lines, "", *_outcome(fields)])
    if result.stopped == "diverged":
        raise InputError(f"The run diverged, and {folder} has its last good model. Try a smaller --lr.")


def _fields(result: fp.Result, problem: Problem, method: str, folder: Path) -> dict[str, Any]:
    last = result.history[result.history["trial"] == 0].iloc[-1].dropna()
    table = result.notes.get("table", {})
    fields = {
        "rounds": int(last["round"]),
        "stopped": result.stopped,
        "test_loss": last.get("test_loss"),
        "test_accuracy": last.get("test_accuracy"),
        "certificate": result.certificate,
        "method": method,
        "model": type(result.model).__name__,
        "clients": len(problem.clients),
        "l2": getattr(result.model, "l2", None) if problem.convex else None,
        "out": folder,
        "report": folder / "report.html",
    }
    return fields | {
        key: table[key] for key in ("task", "labels", "positive", "metrics", "rules") if key in table
    }


def _outcome(fields: dict[str, Any]) -> list[str]:
    penalty = f" with l2 = {fields['l2']:.3g}" if fields["l2"] else ""
    ending = {"converged": "converged in", "diverged": "diverged after"}.get(fields["stopped"], "ran")
    lines = [f"{fields['model']}{penalty}: {fields['method']} {ending} {fields['rounds']:,} rounds."]
    figures = [f"{name} {value:.4g}" for name, value in fields.get("metrics", {}).items()]
    if fields["test_accuracy"] is not None:
        figures.insert(0, f"accuracy {fields['test_accuracy']:.1%}")
    if fields["test_loss"] is not None:
        lines.append(f"Test {', '.join([*figures, 'loss'])} {fields['test_loss']:.4g}.")
    if fields["certificate"] is not None:
        lines.append(
            f"The parameters are within {upper_bound(fields['certificate'])} of the pooled fit, for certain."
        )
    return [*lines, f"Report: {fields['report']}"]
