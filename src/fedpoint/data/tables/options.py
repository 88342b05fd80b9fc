"""What a user says about a table."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedpoint.data.tables.names import fold, quoted
from fedpoint.errors import InputError, check_choice, check_number


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Each field is the command line's option of the same name."""

    target: str
    client_column: str | None = None
    group: str | None = None
    """A column, such as a patient's id, whose rows stay on one side of the split."""
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    """Columns to read as categories even where they hold numbers or dates."""
    missing: Sequence[str] = ()
    """Further spellings of a missing value."""
    task: str | None = None
    """"classification" or "regression". Inferred from the target by default."""
    positive: str | None = None
    l2: float | None = None
    test_fraction: float = 0.2
    encoding: str | None = None
    """Of text files that are neither UTF-8 nor UTF-16, such as "cp1252"."""
    decimal: str | None = None
    """The decimal mark, for columns like 1.234 that read both ways."""
    date_format: str | None = None
    sheet: str | None = None
    keep_case: bool = False
    """Tell categories and labels apart by their letter case."""

    def __post_init__(self) -> None:
        for name in ("drop", "categorical", "missing"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        check_number("--test-fraction", self.test_fraction, least=0, below=1)
        if self.l2 is not None:
            check_number("--l2", self.l2, above=0)
        if self.task is not None:
            check_choice("--task", self.task, ("classification", "regression"))
        if self.decimal is not None:
            check_choice("--decimal", self.decimal, (".", ","))
        others = (self.client_column, self.group, *self.drop)
        if fold(self.target) in {fold(name) for name in others if name}:
            raise InputError(
                f"{quoted(self.target)} is the target, so it cannot be --client-column, --group or --drop."
            )

    @property
    def identifiers(self) -> list[str]:
        """The columns that say whose row it is. They are never features."""
        return [name for name in (self.client_column, self.group) if name]
