"""The progress bar."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedpoint.engines.simulator.history import Record

_SHOWN = ("train_loss", "test_accuracy", "distance")


def with_progress(
    records: Generator[Record], done: int, rounds: int, wanted: bool | None
) -> Iterator[Record]:
    """The same records, under a bar on standard error: by default only in a terminal or a notebook."""
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if wanted is None else wanted):
        yield from records
        return
    columns = (
        TextColumn("round"),
        MofNCompleteColumn(),
        BarColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    latest: dict[str, float] = {}
    bar = Progress(*columns, console=console, redirect_stdout=console.is_terminal and Console().is_terminal)
    # A notebook keeps the traceback of a Ctrl-C, and with it this frame, the workers and the folder's lock.
    with bar, closing(records):
        task = bar.add_task("", total=rounds, completed=done)
        for record in records:
            latest |= {
                name: value for name in _SHOWN if not math.isnan(value := record.metrics.get(name, math.nan))
            }
            bar.update(
                task, completed=record.round, description="  ".join(f"{k} {v:.4g}" for k, v in latest.items())
            )
            yield record
