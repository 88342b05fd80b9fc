"""fedpoint predict."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

import fedpoint as fp
from fedpoint.cli import output
from fedpoint.cli.options import FileOptions, expand, given
from fedpoint.errors import InputError
lazy from fedpoint.cli import models
lazy from fedpoint.results.spreadsheets import write_csv


@expand
def predict(
    run: Annotated[Path, typer.Argument(help="A folder that fedpoint train wrote for a table.")],
    data: Annotated[Path, typer.Argument(help="A table, or a folder of them.")],
    files: FileOptions,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="A column to copy, such as an id. Repeatable.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="FILE.py:FACTORY", help="Your own model's code, if the run used it.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new CSV file. Default: standard output.")
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Apply the model in the folder RUN to the table DATA, and write its predictions as CSV."""
    if out is not None and out.exists():
        raise InputError(f"{out} exists. Remove it, or choose another --out.")
    with output.working():
        frame = fp.tabular.predict(_load(run, model), data, keep=keep or (), **given(files))
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_csv(frame, out)
        output.answer(as_json, {"rows": len(frame), "out": out}, [f"Wrote {len(frame):,} rows to {out}."])
    elif as_json:
        columns = {name: column.tolist() for name, column in frame.items()}
        output.answer(True, {"rows": len(frame), "columns": columns}, [])
    else:
        if sys.stdout.isatty():
            frame = frame.map(output.printable, na_action="ignore").rename(columns=output.printable)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        write_csv(frame, sys.stdout)


def _load(run: Path, model: str | None) -> fp.Result:
    result = fp.load(run)
    encoding, name = result.notes.get("encoding"), str(result.notes.get("model", ""))
    if encoding is None or (model is None and ":" not in name):
        return result
    if model is None:
        # A run folder may come from anyone, so it never chooses the code to run.
        raise InputError(f"This run's model is your own code. If you trust that file, add --model {name}")
    models.check_name(model)
    outputs = len(encoding["target"].get("keys", ())) or 1
    return fp.load(run, model=models.network(model, (encoding["features"],), outputs))
