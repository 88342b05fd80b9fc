"""fedpoint report."""

from pathlib import Path
from typing import Annotated

import typer

from fedpoint.cli import output
lazy from fedpoint.results.folder import write_report


def report(
    run: Annotated[Path, typer.Argument(help="A run's folder.")], as_json: output.AsJson = False
) -> None:
    """Write report.html in the folder RUN again."""
    with output.working():
        path = write_report(run)
    output.answer(as_json, {"report": path}, [f"Report: {path}"])
