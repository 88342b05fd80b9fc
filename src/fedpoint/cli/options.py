"""Options that several commands share, in groups.

A command takes a group as one parameter, and `expand` shows Typer the group's fields:

    @expand
    def train(data: DataOptions, method: MethodOptions, seed: Seed = 0) -> None: ...
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Seed = Annotated[int, Option(metavar="N", help="Decides the split, the starting model and every draw.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu or cuda. Default: the GPU if there is one.")]


def _panel(title: str) -> Callable[[str, str], Any]:
    return lambda metavar, help: Option(metavar=metavar, help=help, rich_help_panel=title)


_file, _table, _data, _step = map(_panel, ("Reading files", "Tables", "Data and model", "Method"))


@dataclass(frozen=True)
class FileOptions:
    """How to read a table."""

    encoding: Annotated[str | None, _file("NAME", "Of files that are not UTF-8 or UTF-16, as in cp1252.")] = (
        None
    )
    decimal: Annotated[str | None, _file("MARK", "The decimal mark, . or , where 1.234 reads two ways.")] = (
        None
    )
    date_format: Annotated[str | None, _file("FORMAT", "As in %d/%m/%Y, where dates read two ways.")] = None
    missing: Annotated[list[str] | None, _file("TEXT", "A code for a missing value. Repeatable.")] = None
    sheet: Annotated[str | None, _file("NAME", "The workbook's sheet, if several hold such a table.")] = None


@dataclass(frozen=True)
class ColumnOptions:
    """What a table's columns are for."""

    target: Annotated[str | None, _table("COL", "The table's column to predict.")] = None
    client_column: Annotated[str | None, _table("COL", "The column that names each row's site.")] = None
    group: Annotated[str | None, _table("COL", "An id whose rows stay on one side of the test split.")] = None
    drop: Annotated[list[str] | None, _table("COL", "A column to leave out. Repeatable.")] = None
    categorical: Annotated[list[str] | None, _table("COL", "Read this column as categories. Repeatable.")] = (
        None
    )
    positive: Annotated[str | None, _table("LABEL", "Which of two labels is the positive one.")] = None
    task: Annotated[str | None, _table("TASK", "classification or regression. Default: inferred.")] = None
    test_fraction: Annotated[float | None, _table("X", "The table's share held out. Default: 0.2.")] = None
    keep_case: Annotated[
        bool, Option("--keep-case", help="Tell categories apart by letter case.", rich_help_panel="Tables")
    ] = False


@dataclass(frozen=True)
class DataOptions:
    """The data, its clients and the model."""

    data: Annotated[str, Argument()] = "digits"
    columns: ColumnOptions = ColumnOptions()
    files: FileOptions = FileOptions()
    test: Annotated[Path | None, _data("DATA", "A table to test on, in place of held-out rows.")] = None
    image_size: Annotated[int | None, _data("N", "Scale image files and crop them to N by N pixels.")] = None
    clients: Annotated[int | None, _data("N", "How many clients to simulate. Default: 10.")] = None
    split: Annotated[
        str | None,
        _data(
            "SCHEME",
            "iid, dirichlet:ALPHA, shards:K or main-class:FRACTION. Default: dirichlet:0.3; iid for a table.",
        ),
    ] = None
    model: Annotated[
        str | None,
        _data(
            "NAME",
            "linear (logistic, softmax or ridge), mlp, cnn, resnet18, or FILE.py:FACTORY. "
            "Default: linear for a table, cnn for colour images, else mlp.",
        ),
    ] = None
    l2: Annotated[float | None, _data("X", "A linear model's penalty. Default: 1/rows, at least 1e-4.")] = (
        None
    )


@dataclass(frozen=True)
class StepOptions:
    """A method's settings. Those left out keep the method's defaults."""

    lr: Annotated[float | None, _step("X", "The local step size. Default: the method's own.")] = None
    local_steps: Annotated[int | None, _step("N", "Local steps per round.")] = None
    batch_size: Annotated[int | None, _step("N", "Rows per local step.")] = None
    momentum: Annotated[float | None, _step("X", "Of the local steps.")] = None
    weight_decay: Annotated[float | None, _step("X", "Of the local steps.")] = None
    server_lr: Annotated[float | None, _step("X", "The server's step size, for the FedAdam family.")] = None
    scaling: Annotated[
        str | None, _step("NAME", "SAVIC's: adam, rmsprop, adagrad, adahessian, oasis or none.")
    ] = None
    mu: Annotated[float | None, _step("X", "FedProx's pull towards the server's model.")] = None


def expand(command: Callable[..., None]) -> Callable[..., None]:
    """The command with each group's fields as parameters of its own."""

    def flatten(function: Callable[..., Any]) -> list[inspect.Parameter]:
        flat = []
        for parameter in inspect.signature(function).parameters.values():
            group = parameter.annotation
            flat += flatten(group) if _is_group(group) else [parameter.replace(kind=parameter.KEYWORD_ONLY)]
        return flat

    def call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
        return function(
            **{
                name: call(parameter.annotation, values) if _is_group(parameter.annotation) else values[name]
                for name, parameter in inspect.signature(function).parameters.items()
            }
        )

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        call(command, values)

    parameters = flatten(command)
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and is_dataclass(annotation)


def given(group: Any) -> dict[str, Any]:
    """The options of a group that the user gave."""
    return {name: value for name, value in vars(group).items() if value is not None and value is not False}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
