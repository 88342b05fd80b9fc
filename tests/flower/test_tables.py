"""The table workflow across sites, and what a site keeps to itself."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from flower.fake_grid import SITES, TEST, TRAIN, assert_same_model, job_of, run
from visits import saved, visits

import fedpoint as fp


def table_job(folder, frames=None, target="readmitted", patience=1, **options):
    frames = frames or [visits(150 + 40 * seed, seed) for seed in range(3)]
    files = [
        saved(frame, folder / "tables" / f"{name}.csv") for name, frame in zip(SITES, frames, strict=True)
    ]
    job = fp.flower.TableJob(
        table=fp.tabular.TableOptions(target=target, **options),
        method=fp.LBFGS(),
        sites=SITES,
        rounds=100,
        tolerance=0.05,
        patience=patience,
    )
    return job, [{"data": str(file)} for file in files]


def everything_sent(grid):
    return json.dumps([reply.header for _, reply in grid.replies])


@pytest.mark.parametrize("target", ["readmitted", "hospital", "cost"])
def test_sites_fit_what_one_machine_fits_to_their_files(target, tmp_path):
    job, configs = table_job(tmp_path, target=target)
    result, _ = run(job, tmp_path, configs=configs, report=target == "readmitted")
    expected = fp.tabular.fit(tmp_path / "tables", target=target, tolerance=0.05)
    assert_same_model(result, expected)
    assert (result.stopped, result.rounds) == ("converged", expected.rounds)
    assert result.history["test_loss"].to_numpy() == pytest.approx(expected.history["test_loss"].to_numpy())
    table, pooled = result.notes["table"], expected.notes["table"]
    assert (table["clients"], table["test_rows"]) == (SITES, pooled["test_rows"])
    for name, value in table["metrics"].items():
        # Scores leave a site in groups of ten.
        assert value == pytest.approx(pooled["metrics"][name], abs=0.05 if name == "AUC" else 1e-9)
    file = configs[0]["data"]
    pd.testing.assert_frame_equal(
        fp.tabular.predict(tmp_path / "run", file), fp.tabular.predict(expected, file)
    )


def test_each_site_says_how_its_file_was_saved(tmp_path):
    job, configs = table_job(tmp_path)
    expected = fp.tabular.fit(tmp_path / "tables", target="readmitted", tolerance=0.05)
    saved(visits(150, 0), tmp_path / "tables/east.csv", encoding="cp1252", sep=";", decimal=",")
    configs[0]["encoding"] = "cp1252"
    assert_same_model(run(job, tmp_path, configs=configs)[0], expected)


def test_no_figure_describes_fewer_than_ten_rows(tmp_path):
    frames = [visits(size, size) for size in (300, 140, 30)]
    for frame in frames:
        frame["patient"] = [f"Patient {number}x" for number in range(len(frame))]
        frame.loc[:3, "ward"] = "Rare ward"
    job, configs = table_job(tmp_path, frames)
    result, grid = run(job, tmp_path, configs=configs)
    assert "Patient" not in everything_sent(grid)
    assert "Rare" not in everything_sent(grid)
    last = {site: reply.tensors for site, reply in grid.replies}
    for seen in (last[0], last[1]):
        for counts in (seen["seen.tally.scores"].sum(0), seen["seen.tally.calibration"][0]):
            assert counts[counts > 0].min() >= 10
            assert counts.sum() == seen["seen.test_rows"]
    assert last[2]["seen.figures"].isnan().all()
    assert not any(entry.any() for name, entry in last[2].items() if "tally" in name)
    assert result.per_client["test_rows"].tolist() == [60, 28, 0]


def test_a_message_that_quotes_a_cell_stays_at_the_site(tmp_path, capsys, caplog):
    frames = [visits(100, seed).astype({"cost": object}) for seed in range(3)]
    frames[1].loc[7, "cost"] = "confidential"
    job, configs = table_job(tmp_path, frames)
    replies = []

    def listen(site, request, answer):
        replies.append(answer())
        return replies[-1:]

    with pytest.raises(TimeoutError, match="north failed, and its own log says why") as error:
        run(job, tmp_path, configs=configs, meddle=listen)
    assert (replies[1].header, replies[1].tensors) == ({"fault": "failed"}, {})
    assert "confidential" not in f"{error.value}{caplog.text}"
    assert "confidential" in capsys.readouterr().err


def test_an_exception_in_training_stays_at_the_site(tmp_path, capsys, caplog):
    calls = iter(range(1000))

    def loss(output, target):
        if len(target) == 25 and output.requires_grad and output.any() and next(calls) > 8:
            raise KeyError("confidential")
        return fp.Logistic(4).loss(output, target)

    result, grid = run(job_of(fp.FedAvg(batch_size=None), loss=loss, test=None), tmp_path)
    assert set(result.drops["reason"]) == {"failed"}
    assert "confidential" not in everything_sent(grid) + caplog.text
    assert "KeyError: 'confidential'" in capsys.readouterr().err


def test_a_site_with_a_handful_of_rows_sends_nothing_of_them(tmp_path):
    few = tuple(part[:9] for part in TRAIN[0])
    with pytest.raises(TimeoutError, match="east has too few training rows"):
        run(job_of(fp.FedAvg(), train=[few, *TRAIN[1:]], patience=1), tmp_path)
    result, grid = run(job_of(fp.FedAvg(), test=[few, *TEST[1:]]), tmp_path)
    figures = [reply.tensors["seen.figures"] for site, reply in grid.replies if site == 0 and reply.tensors]
    assert torch.stack(figures).isnan().all()
    assert np.isfinite(result.history["test_loss"]).all()


def test_a_misspelt_column_is_refused_before_training(tmp_path):
    job, configs = table_job(tmp_path, drop=["wrad"])
    with pytest.raises(fp.InputError, match=r"No site has the column .wrad."):
        run(job, tmp_path, configs=configs)


def test_a_summary_that_makes_no_sense_is_named(tmp_path):
    job, configs = table_job(tmp_path)

    def meddle(site, request, answer):
        reply = answer()
        if site == 2:
            reply.header["introduction"]["summary"]["columns"]["age"]["mean"] = "old"
        return [reply]

    with pytest.raises(TimeoutError, match="west sent a reply that cannot be read"):
        run(job, tmp_path, configs=configs, meddle=meddle)
