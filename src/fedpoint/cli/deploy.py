"""fedpoint deploy."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import fedpoint as fp
from fedpoint.cli import output
from fedpoint.cli.methods import EXACT, METHODS, build_method, method_name
from fedpoint.cli.options import ColumnOptions, FileOptions, Seed, StepOptions, expand, given
from fedpoint.errors import InputError, check_count
lazy from fedpoint.flower.apps import require_flower
lazy from fedpoint.flower.scaffold import write_deployment

_STOCHASTIC_ROUNDS = 50

app = typer.Typer(help="Train across separate organisations, on a Flower federation.", no_args_is_help=True)


@app.command()
@expand
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that does not exist yet.")],
    columns: ColumnOptions,
    files: FileOptions,
    steps: StepOptions,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A site. Repeatable. Default: site1, site2 and site3."),
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="NAME", help="The name or address that sites reach the server by.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", help="The proxy's port. The next few are used on loopback.")
    ] = 8443,
    method: Annotated[str, typer.Option(metavar="NAME", help=f"{', '.join(METHODS)}.")] = "lbfgs",
    rounds: Annotated[
        int | None, typer.Option(metavar="N", help="Default: 50; up to 1,000 for lbfgs, auto and fedgd.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="X", help="Stop at this certificate. Default: 1e-4 for lbfgs, auto and fedgd."),
    ] = None,
    quorum: Annotated[
        int | None,
        typer.Option(metavar="N", help="Replies that make a round. Default: a majority."),
    ] = None,
    deadline: Annotated[float, typer.Option(metavar="SECONDS", help="A site's time for a reply.")] = 600.0,
    l2: Annotated[
        float | None, typer.Option(metavar="X", help="The penalty. Default: 1/rows, at least 1e-4.")
    ] = None,
    seed: Seed = 0,
    as_json: output.AsJson = False,
) -> None:
    """Write a federation that fits a linear model to one table per site: the app, keys, proxy and scripts."""
    name = method_name(method)
    if rounds is not None:
        check_count("--rounds", rounds)
    with output.working():
        try:
            require_flower()
        except ImportError as error:
            raise InputError(str(error)) from None
        exact = name in EXACT
        table: dict[str, Any] = {"target": "target"} | given(columns) | given(files)
        job = fp.flower.TableJob(
            table=fp.tabular.TableOptions(**table, l2=l2),
            method=build_method(name, steps),
            sites=sorted(site or ["site1", "site2", "site3"], key=str.lower),
            rounds=rounds or (fp.tabular.ROUNDS if exact else _STOCHASTIC_ROUNDS),
            tolerance=fp.tabular.TOLERANCE if exact and tolerance is None else tolerance,
            quorum=quorum,
            deadline=deadline,
            seed=seed,
        )
        folder = folder.expanduser()
        write_deployment(folder, job, given(steps), host, port)
    start, register, run = (
        shlex.quote(str(folder / "server" / f"{one}.sh")) for one in ("start", "register", "run")
    )
    lines = [
        f"Wrote {folder}, for the sites {', '.join(job.sites)}.",
        *[f'With no --target, the column to predict is "target". Change it in {folder / "app" / "job.py"}.']
        * (columns.target is None),
        f"1. Start {start}, then run {register} once.",
        f"2. Hand each site its folder from {folder / 'sites'}. It names its file in site.toml, "
        "and starts start.sh.",
        f"3. Run {run}.",
    ]
    output.answer(as_json, {"out": folder, "sites": job.sites, "host": host, "port": port}, lines)
