"""fedpoint plan."""

from typing import Annotated, Any

import typer

import fedpoint as fp
from fedpoint.cli import output
from fedpoint.cli.options import DataOptions, Seed, expand
from fedpoint.errors import InputError, check_count, check_number
lazy from fedpoint.cli.problem import load_problem
lazy from fedpoint.models.convex import ConvexModel
lazy from fedpoint.report.words import upper_bound
lazy from fedpoint.theory.planning import Plan


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@expand
def plan(
    data: DataOptions,
    distance: Annotated[float, _option("X", "How near the parameters must come to the pooled fit.")] = 0.05,
    delta: Annotated[float, _option("X", "The allowed probability of missing that.")] = 0.01,
    cohort: Annotated[int | None, _option("N", "Clients per round. Default: all.")] = None,
    participation: Annotated[float | None, _option("P", "Instead, each client's chance per round.")] = None,
    noise: Annotated[float | None, _option("X", "The deviation of Gaussian noise on the updates.")] = None,
    rounding: Annotated[float | None, _option("STEP", "Round updates stochastically to this grid.")] = None,
    batch_size: Annotated[int | None, _option("N", "Rows per step. Default: chosen by the plan.")] = None,
    max_rounds: Annotated[int, _option("N", "The longest plan to consider.")] = 100_000,
    seed: Seed = 0,
    as_json: output.AsJson = False,
) -> None:
    """Find the step, batch size and rounds with which FedGD provably comes near a linear model's optimum."""
    check_number("--distance", distance, above=0)
    check_number("--delta", delta, above=0, below=1)
    check_count("--max-rounds", max_rounds)
    if cohort is not None and participation is not None:
        raise InputError("Give --cohort or --participation, not both.")
    with output.working():
        chosen = None if participation is None else fp.Bernoulli(participation)
        conditions: dict[str, Any] = {
            "participation": chosen if cohort is None else fp.Cohort(cohort),
            "noise": None if noise is None else fp.Gaussian(noise),
            "uplink": None if rounding is None else fp.Round(rounding, stochastic=True),
        }
        problem = load_problem(data, seed, default_model="linear")
        if not isinstance(problem.model, ConvexModel):
            raise InputError(
                f"A plan needs a convex model, and {problem.model_name} is none. Use --model linear."
            )
        found: Plan | fp.Unreachable
        try:
            found = fp.plan(
                problem.model,
                problem.clients,
                distance=distance,
                delta=delta,
                batch_size="auto" if batch_size is None else batch_size,
                max_rounds=max_rounds,
                **conditions,
            )
        except fp.Unreachable as refusal:
            found = refusal
    target = {"distance": distance, "delta": delta}
    if isinstance(found, fp.Unreachable):
        if as_json:
            output.answer(
                True, {"reachable": False, **target, "floor": found.floor, "cause": found.cause}, []
            )
        raise found
    batch = "all of a client's rows" if found.batch_size is None else f"batches of {found.batch_size:,}"
    settings = f"--method fedgd --lr {found.lr!r} --rounds {found.rounds}"
    settings += f" --batch-size {found.batch_size}" * (found.batch_size is not None)
    settings += f" --cohort {cohort}" * (cohort is not None)
    lines = [
        f"FedGD with a step of {found.lr:g} on {batch} needs {found.rounds:,} rounds.",
        f"The parameters are then within {upper_bound(found.quantile)} of the pooled fit, with probability "
        f"at least {1 - delta:.12g} (bound {found.bound}).",
        f"Expected traffic: {found.bytes_up:,} bytes up{' at most' * bool(rounding)} "
        f"and {found.bytes_down:,} down.",
    ]
    if participation is None and noise is None and rounding is None:
        lines.append(f"To run it, give fedpoint train the same data options and {settings}")
    names = ("lr", "batch_size", "rounds", "quantile", "bound", "bytes_up", "bytes_down")
    fields = {"reachable": True, **target, "method": "FedGD"} | {name: getattr(found, name) for name in names}
    output.answer(as_json, fields, [*problem.lines, "", *lines])
