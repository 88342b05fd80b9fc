"""The table workflow, with each site reading its own file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpoint.data import tables
from fedpoint.data.tables import Table, TableOptions, limits
from fedpoint.data.tables.names import fold, quoted
from fedpoint.data.tables.pooling import pool
from fedpoint.errors import InputError
from fedpoint.flower.faults import Fault
from fedpoint.flower.job import BaseJob, Config, Json
from fedpoint.methods.protocol import State
from fedpoint.results.result import Result
from fedpoint.tabular import convex_model, table_notes, tally
from fedpoint.tabular.evaluation import outputs_of

_FILE_OPTIONS = ("encoding", "decimal", "date_format", "sheet")


@dataclass(frozen=True, kw_only=True)
class TableJob(BaseJob):
    """The linear model that `fedpoint train` would fit to a folder with all the sites' files.

    A site's node config names its file as `data`, and may give its `encoding`, `decimal`, `date_format` and
    `sheet`.

    >>> TableJob(table=TableOptions(target="readmitted"), method=LBFGS(), sites=["a", "b"], rounds=100)
    """

    table: TableOptions

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.table, TableOptions):
            raise InputError(f"table must be a fp.tabular.TableOptions(target=...), not {self.table!r}.")
        if self.table.client_column:
            raise InputError(
                "Each site is one client, so there is no --client-column. To ignore it, --drop it."
            )
        self.method.check(self.engine_options().setting(True, len(self.sites)))

    def _split(self, config: Config, name: str) -> tuple[Table, Table]:
        if "data" not in config:
            raise InputError('The node config does not name this site\'s file. Add: data = "visits.csv"')
        options = replace(self.table, **{key: config[key] for key in _FILE_OPTIONS if key in config})
        table = tables.read_table(Path(config["data"]).expanduser(), options)
        train, test = tables.split_rows(table, options, self.seed, name)
        if self._people(train) < limits.FEW_ROWS:
            raise Fault("few rows")
        return train, test

    def _people(self, table: Table) -> int:
        return len(np.unique(table.values(self.table.group))) if self.table.group else len(table)

    @property
    def _named_columns(self) -> list[str]:
        return [*self.table.drop, *self.table.categorical]

    def introduce(self, config: Config, name: str) -> Json:
        train, _ = self._split(config, name)
        header = set(map(fold, train.header))
        return {
            "rows": len(train),
            "summary": tables.summarize(train, self.table),
            "has": [column for column in self._named_columns if fold(column) in header],
        }

    def check_introduction(self, introduction: Json) -> None:
        summary = introduction["summary"]
        for column in (summary["target"], *summary["columns"].values()):
            pool({"": column})
        if summary["rows"] != introduction["rows"] or not isinstance(introduction["has"], list):
            raise Fault("malformed")

    def agree(self, introductions: Sequence[Json]) -> Json:
        for column in self._named_columns:
            if not any(column in introduction["has"] for introduction in introductions):
                raise InputError(f"No site has the column {quoted(column)}, named in drop or categorical.")
        summaries = {name: one["summary"] for name, one in zip(self.sites, introductions, strict=True)}
        return {"convex": True, "carried": [], "encoding": tables.merge(summaries, self.table)}

    def start(self, terms: Json) -> nn.Module:
        return convex_model(terms["encoding"])

    def read(self, config: Config, name: str, terms: Json) -> tuple[Any, Any]:
        encoding, (train, test) = terms["encoding"], self._split(config, name)
        test = tables.labelled(test, encoding)
        enough = self._people(test) >= limits.FEW_ROWS
        return tables.encode(train, encoding), tables.encode(test, encoding) if enough else None

    @property
    def columns(self) -> list[str]:
        return ["test_loss", "test_accuracy"] * (self.table.test_fraction > 0)

    def tally(self, model: nn.Module, test: Any, terms: Json) -> State:
        encoding = terms["encoding"]
        x, y = test or (torch.zeros(0, encoding["features"]), torch.zeros(0, dtype=torch.int64))
        sums = tally(outputs_of(model, x, encoding), y, encoding)
        # A fine histogram would give away single rows' scores and labels.
        if "scores" in sums:
            sums["scores"] = _in_groups(sums["scores"], sums["scores"].sum(0))
        if "calibration" in sums:
            sums["calibration"] = _in_groups(sums["calibration"], sums["calibration"][0])
        return {name: torch.from_numpy(entry).double() for name, entry in sums.items()}

    def annotate(self, result: Result, terms: Json, tally: State) -> None:
        total = {name: entry.numpy() for name, entry in tally.items()} if tally["rows"] else None
        rules = ["No rows are held out for testing."]
        if self.table.test_fraction:
            rules = [
                f"Each site holds out about {100 * self.table.test_fraction:g}% of its rows for testing "
                f"(seed {self.seed}), and reports on them only if they are {limits.FEW_ROWS} or more."
            ]
        if total and "scores" in total:
            rules.append(
                f"Sites report scores in groups of {limits.FEW_ROWS} rows or more, so the AUC is approximate."
            )
        result.notes |= {
            "table": table_notes(result.model, terms["encoding"], self.sites, total, rules),
            "encoding": terms["encoding"],
            "options": asdict(self.table),
        }


def _in_groups(histogram: NDArray[np.float64], rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """`[sums, bins]` with neighbouring bins moved to their mean place, until none holds just a few rows."""
    merged, group, left = np.zeros_like(histogram), [], rows.sum()
    for place in np.flatnonzero(rows):
        group.append(place)
        left -= rows[place]
        if not left or min(rows[group].sum(), left) >= limits.FEW_ROWS:
            merged[:, round(np.average(group, weights=rows[group]))] = histogram[:, group].sum(1)
            group = []
    return merged
