"""What the report reads from a result's `notes`. Every key is optional, and other keys are only stored.

The report hides small counts itself.
"""

from typing import Literal, NotRequired, TypedDict


class CalibrationBin(TypedDict):
    """Test rows with similar predicted probabilities.

    For a binary task that is the positive label's probability, and `observed` is that label's share.
    For several classes it is the top label's probability, and `observed` is how often that label is right.
    """

    rows: int
    predicted: float
    """The mean predicted probability."""
    observed: float


class Coefficient(TypedDict):
    column: str
    value: float
    """Per unit of the original column: log-odds for labels, the target's own units for regression."""
    category: NotRequired[str]
    """For an indicator, the category (or "missing") that it stands for."""
    rows: NotRequired[int]
    """For an indicator, the training rows that have it."""
    label: NotRequired[str]
    """With several classes, the one whose score this adds to."""
    standardized: NotRequired[float]
    """Per standard deviation of the column. The report lists the largest first."""


class TableNotes(TypedDict, total=False):
    task: Literal["binary", "multiclass", "regression"]
    target: str
    labels: list[str]
    """The name of each class, by class index."""
    positive: str
    clients: list[str]
    """The name of each client, by client index."""
    l2: float
    rules: list[str]
    """A sentence for each choice made on the user's behalf: the split, dates, dropped columns and so on."""
    test_rows: int
    metrics: dict[str, float]
    """Figures on the test rows that the history lacks, by the name to show: "AUC", "R squared"."""
    calibration: list[CalibrationBin]
    """In order of probability. The report merges small bins with their neighbours."""
    coefficients: list[Coefficient]
    intercepts: list[float]
    """In original units: one, or one per class."""


class Notes(TypedDict, total=False):
    title: str
    command: list[str]
    """The arguments, starting with "fedpoint", of the command that repeats the run."""
    remarks: list[str]
    """Sentences to show under the outcome."""
    table: TableNotes
