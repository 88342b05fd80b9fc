"""`fedpoint reproduce`: the papers' experiments."""

from pathlib import Path
from typing import Annotated

import typer

from fedpoint.cli import output, reproduce_savic
lazy from fedpoint.experiments.sub_weibull import Experiment, plot
lazy from fedpoint.results.folder import fresh_folder
lazy from fedpoint.results.spreadsheets import write_csv

app = typer.Typer(help="Rerun a paper's experiments, and compare with its figures.")
app.command()(reproduce_savic.savic)


@app.command("sub-weibull")
def sub_weibull(
    trials: Annotated[int, typer.Option(min=1, max=10_000, help="Independent repeats of each run.")] = 100,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Decides the data and the trials.")] = 0,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the tables and the plot. Default: a new one in runs/.")
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Tables I, II and III of the paper on stochastic operators with sub-Weibull errors."""
    folder = out or fresh_folder("sub-weibull")
    folder.mkdir(parents=True, exist_ok=True)
    experiment, tables, lines = Experiment(trials, seed), {}, []
    makers = (experiment.asynchrony, experiment.additive_errors, experiment.stochastic_gradients)
    with output.working():
        for number, make in enumerate(makers, 1):
            output.note(f"Computing table {number} of 3...")
            tables[f"table_{number}"] = table = make()
            write_csv(table.rows, folder / f"table_{number}.csv")
            headings = ["paper" if name.startswith("paper_") else name for name in table.rows]
            shown = table.rows.round(4 if number == 1 else 3).to_string(index=False, header=headings)
            lines += [table.title, *shown.splitlines(), ""]
        plot(*tables.values()).savefig(folder / "sub-weibull.png", dpi=120)
    fields = {name: table.rows.to_dict("records") for name, table in tables.items()}
    lines += [
        "The paper's data is not published, so accuracies differ with the seed.",
        "In Table III, error uses the paper's unrescaled batch, and unbiased_error uses FedGD's default.",
        f"Means over {trials} trials. Tables and plot: {folder}",
    ]
    output.answer(as_json, {"trials": trials, "seed": seed, **fields, "out": str(folder)}, lines)
