"""The run folder: save a result, load it again, and write its report."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from fedpoint.errors import InputError, NoGuarantee
from fedpoint.results import frames, storage
from fedpoint.results.result import Execution, Result
from fedpoint.results.spreadsheets import write_csv
from fedpoint.results.storage import StrPath
from fedpoint.results.weights import SavedModels, State, Template, blueprint_of, state_of
lazy from fedpoint.report.pages import Run, run_page

_DELTA = 0.01


@dataclass(frozen=True)
class _SavedGuarantee:
    """The guarantee at one delta, or why there is none. Any other needs the run's data."""

    delta: float
    table: pd.DataFrame | None
    refusal: str | None

    @classmethod
    def of(cls, result: Result) -> _SavedGuarantee:
        try:
            return cls(_DELTA, result.guarantee(_DELTA), None)
        except NoGuarantee as refusal:
            return cls(_DELTA, None, str(refusal))

    def __call__(self, delta: float) -> pd.DataFrame:
        if self.table is None:
            raise NoGuarantee(self.refusal)
        if delta != self.delta:
            raise NoGuarantee(
                f"A saved run keeps its guarantee for delta={self.delta} only. "
                "For another, call guarantee() on what simulate returned."
            )
        return self.table.copy()


def save(result: Result, folder: StrPath) -> Path:
    folder = Path(folder).expanduser()
    with storage.Writer.for_run(folder, result.run_id) as writer:
        _check_no_loss(result, folder)
        guarantee = _SavedGuarantee.of(result)
        description = storage.to_json(_describe(result, guarantee), indent=2)
        first = result.state_dict
        layout, details = _pack_details(result, guarantee, first)
        page = _page(result, guarantee)
        with writer.transaction("the run") as staging:
            (staging / storage.DESCRIPTION).write_text(description + "\n", encoding="utf-8")
            (staging / storage.REPORT).write_bytes(page)
            storage.write_tensors(staging / storage.MODEL, first, {"format": "pt"})
            storage.write_tensors(staging / storage.DETAILS, details, {"fedpoint": storage.to_json(layout)})
            write_csv(result.history, staging / storage.HISTORY)
    return folder


def _check_no_loss(result: Result, folder: Path) -> None:
    if storage.owner(folder) not in (None, result.run_id):
        raise InputError(f"{folder} holds another run, which saving would overwrite. Choose another folder.")
    saved = storage.read_description(folder)
    if saved is not None and saved.get("rounds", 0) > result.rounds:
        raise InputError(
            f"{folder} holds this run after {saved['rounds']} rounds, and this result has only "
            f"{result.rounds}. Choose another folder."
        )


def _describe(result: Result, guarantee: _SavedGuarantee) -> dict[str, Any]:
    return {
        "format": storage.FORMAT,
        "run_id": result.run_id,
        "rounds": result.rounds,
        "stops": list(result.stops),
        "certificates": None if result.certificates is None else list(result.certificates),
        "guarantee": {"delta": guarantee.delta, "refusal": guarantee.refusal},
        "model": blueprint_of(result.models),
        "settings": result.settings,
        "execution": asdict(result.execution),
        "versions": result.versions,
        "notes": result.notes,
    }


def _pack_details(result: Result, guarantee: _SavedGuarantee, first: State) -> tuple[dict[str, Any], State]:
    """The tables, and every model's tensors that differ from trial 0's: frozen ones are stored once."""
    tables = {name: getattr(result, name) for name in ("history", "drops", "per_client", "label_counts")}
    layout: dict[str, Any] = {"run_id": result.run_id, "keys": list(first), "tables": {}}
    tensors: State = {}
    for name, table in (tables | {"guarantee": guarantee.table}).items():
        if table is not None:
            layout["tables"][name], columns = frames.pack(name, table)
            tensors |= columns
    for group, models in (("models", result.models), ("average_models", result.average_models or ())):
        layout[group] = len(models)
        for trial in range(len(models)):
            for key, tensor in state_of(models, trial).items():
                if key not in first or not _same(tensor, first[key]):
                    tensors[f"{group}/{trial}/{key}"] = tensor
    return layout, tensors


def _same(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(
        storage.raw_bytes(a), storage.raw_bytes(b)
    )


def load(folder: StrPath, model: Template | None = None) -> Result:
    """Open a folder that `Result.save` or the command line wrote.

    `.state_dict` always has the weights. `.model` is rebuilt for fedpoint's own models. For any other, pass
    as `model` an instance to copy, or a function that makes one: `fp.load("runs/first", model=Net)`.
    """
    folder = Path(folder).expanduser()
    if model is not None and not callable(model):
        raise InputError(f"model must be an nn.Module or a function that makes one, not {model!r}.")
    description = storage.read_description(folder)
    if description is None:
        raise InputError(_why_not_a_run(folder))
    first = storage.read_tensors(storage.locate(folder, storage.MODEL))
    path = storage.locate(folder, storage.DETAILS)
    tensors = storage.read_tensors(path)
    with storage.reading(path):
        layout = storage.read_metadata(path)
        if layout["run_id"] != description["run_id"]:
            raise InputError(f"{path} belongs to another run than the {storage.DESCRIPTION} beside it.")
        tables = {name: frames.unpack(name, table, tensors) for name, table in layout["tables"].items()}

    def models(group: str) -> Sequence[nn.Module]:
        states = [
            {key: tensors.get(f"{group}/{trial}/{key}", first[key]) for key in layout["keys"]}
            for trial in range(layout[group])
        ]
        return SavedModels(states, description["model"], model)

    with storage.reading(folder):
        certificates = description["certificates"]
        result = Result(
            models=models("models"),
            history=tables["history"],
            stops=description["stops"],
            execution=Execution(**description["execution"]),
            settings=description["settings"],
            drops=tables["drops"],
            per_client=tables.get("per_client"),
            label_counts=tables.get("label_counts"),
            certificates=certificates and [float("nan" if each is None else each) for each in certificates],
            prove=_SavedGuarantee(table=tables.get("guarantee"), **description["guarantee"]),
            average_models=models("average_models") or None,
            run_id=description["run_id"],
            notes=description["notes"],
            versions=description["versions"],
        )
    if model is not None:
        result.models[0]  # A model that does not fit is refused now, not on first use.
    return result


def _why_not_a_run(folder: Path) -> str:
    if not folder.is_dir():
        return (
            f"{folder} is a file: name the run's folder."
            if folder.exists()
            else f"No folder {folder} exists."
        )
    if storage.locate(folder, storage.CHECKPOINT).exists():
        return (
            f"{folder} holds only a checkpoint. Repeat the command to finish the run or, in Python, "
            "repeat the call with this checkpoint= and save its result."
        )
    return f"{folder} is not a run folder: it has no {storage.DESCRIPTION}."


def write_report(folder: StrPath) -> Path:
    """Write a saved run's report.html afresh, and return its path."""
    folder = Path(folder).expanduser()
    result = load(folder)
    with storage.reading(folder / storage.DESCRIPTION):
        page = _page(result, _SavedGuarantee.of(result))
    with storage.Writer.for_run(folder, result.run_id) as writer, writer.transaction("the report") as staging:
        (staging / storage.REPORT).write_bytes(page)
    return folder / storage.REPORT


def _page(result: Result, guarantee: _SavedGuarantee) -> bytes:
    run = Run(
        history=result.history,
        stops=result.stops,
        settings=json.loads(storage.to_json(result.settings)),
        execution=str(result.execution),
        drops=result.drops,
        per_client=result.per_client,
        label_counts=result.label_counts,
        certificates=result.certificates,
        guarantee=guarantee.table,
        delta=guarantee.delta,
        no_guarantee=guarantee.refusal if result.prove else None,
        notes=json.loads(storage.to_json(result.notes)),
        versions=result.versions,
    )
    return run_page(run).encode(errors="replace")


def fresh_folder(stem: str = "run", parent: StrPath = "runs") -> Path:
    """A name that no run has, also when several start at once: runs/STEM-20270102-094500-3fa1c2."""
    return Path(parent) / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
