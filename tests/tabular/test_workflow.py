import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import datasets, linear_model, metrics
from visits import saved, visits

import fedpoint as fp
from fedpoint import tabular
from fedpoint.tabular.evaluation import outputs_of

COLUMNS = {"target": "readmitted", "client_column": "hospital"}


def prepare(path, *, test=None, **options):
    return tabular.prepare(path, tabular.TableOptions(**COLUMNS | options), test=test)


def held_out(result, frame):
    (rows,) = result.notes["split"]["test_rows"].values()
    return np.isin(np.arange(len(frame)) + 1, rows)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    frame = visits()
    frame.loc[::9, "cost"] = None
    path = saved(frame, tmp_path_factory.mktemp("visits") / "visits.csv")
    return frame, path, tabular.fit(path, **COLUMNS)


@pytest.mark.parametrize("name", ["breast_cancer", "wine", "diabetes"])
def test_the_fit_is_scikit_learns_pooled_fit(tmp_path, name):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    x, y = frame.drop(columns="target"), frame["target"].to_numpy()
    sites = y.argsort(kind="stable").argsort() * 4 // len(y)
    result = tabular.fit(
        saved(frame.assign(site=sites), tmp_path / "all.csv"), target="target", client_column="site"
    )
    assert result.stopped == "converged"
    assert result.certificate <= tabular.TOLERANCE

    test = held_out(result, frame)
    x = ((x - x[~test].mean()) / x[~test].std(ddof=0))[sorted(x)].assign(bias=1).to_numpy()
    penalty = result.notes["encoding"]["l2"] * (~test).sum()
    if name == "diabetes":
        y = (y - y[~test].mean()) / y[~test].std()
        pooled = linear_model.Ridge(penalty, fit_intercept=False)
        ours = result.notes["table"]["metrics"]["R squared"]
    else:
        pooled = linear_model.LogisticRegression(
            alpha=penalty, fit_intercept=False, solver="newton-cg", tol=1e-12
        )
        ours = result.history["test_accuracy"].iloc[-1]
    pooled.fit(x[~test], y[~test])
    assert ours == pytest.approx(pooled.score(x[test], y[test]), abs=1e-4)
    parameters = torch.column_stack([result.model.weight, result.model.bias]).detach().numpy()
    assert np.linalg.norm(parameters - pooled.coef_) <= result.certificate + 1e-9


def test_a_folder_of_differently_saved_files_equals_one_clean_file(tmp_path):
    frame = visits()
    north, paulo, west = (rows.drop(columns="hospital") for _, rows in frame.groupby("hospital"))
    saved(north.iloc[:, ::-1], tmp_path / "sites" / "North.tsv", sep="\t")
    saved(paulo, tmp_path / "sites" / "São Paulo.csv", sep=";", decimal=",", encoding="cp1252")
    west.rename(columns=str.upper).to_excel(tmp_path / "sites" / "West.xlsx", index=False)
    one = prepare(saved(frame, tmp_path / "all.csv"))
    many = prepare(tmp_path / "sites", client_column=None, encoding="cp1252")
    assert (many.names, many.encoding) == (one.names, one.encoding)
    torch.testing.assert_close((many.clients, many.test), (one.clients, one.test), rtol=0, atol=0)


def test_a_client_may_have_rows_in_several_files(tmp_path):
    frame = visits()
    saved(frame[:200], tmp_path / "2023.csv")
    saved(frame[200:].assign(hospital=frame["hospital"].str.upper()), tmp_path / "2024.csv")
    federation = prepare(tmp_path, test_fraction=0)
    assert federation.names == ["North", "São Paulo", "West"]
    assert [len(y) for _, y in federation.clients] == frame.groupby("hospital").size().tolist()
    assert federation.test is None


def test_clients_too_small_to_be_summarized_still_train(tmp_path):
    frame = visits().assign(hospital=np.arange(300) // 3)
    result = tabular.fit(saved(frame, tmp_path / "all.csv"), **COLUMNS)
    age = result.notes["encoding"]["columns"][0]
    assert age["mean"] == pytest.approx(frame["age"][~held_out(result, frame)].mean())
    assert result.stopped == "converged"


def test_the_encoding_knows_nothing_of_the_test_rows(fitted, tmp_path):
    frame, _, result = fitted
    changed = frame.copy()
    changed.loc[held_out(result, frame), ["age", "ward"]] = [1000, "Elsewhere"]
    assert prepare(saved(changed, tmp_path / "visits.csv")).encoding == result.notes["encoding"]


def test_a_test_file(fitted, tmp_path):
    _, path, _ = fitted
    later = visits(50, seed=1)
    by_site = prepare(path, test=saved(later, tmp_path / "later.csv"))
    assert sum(len(y) for _, y in by_site.clients) == 300
    assert [len(y) for _, y in by_site.test] == later.groupby("hospital").size().tolist()
    later.loc[0, "readmitted"] = "perhaps"
    pooled = prepare(path, test=saved(later.drop(columns="hospital"), tmp_path / "later.csv"))
    assert len(pooled.test[1]) == 49
    assert "unseen in training, are left out: under 10." in " ".join(pooled.rules)


def test_a_test_file_may_share_no_patient(tmp_path):
    frame = visits().assign(patient=np.arange(300) // 2)
    with pytest.raises(fp.InputError, match=r"such as '100', are in both"):
        prepare(
            saved(frame[:201], tmp_path / "a.csv"),
            test=saved(frame[201:], tmp_path / "b.csv"),
            group="patient",
        )


def test_coefficients_in_original_units_give_the_predictions(fitted):
    frame, path, result = fitted
    notes = result.notes["table"]
    value = {(each["column"], each.get("category")): each["value"] for each in notes["coefficients"]}
    whole = frame.dropna()
    odds = (
        notes["intercepts"][0]
        + value["age", None] * whole["age"]
        + value["cost", None] * whole["cost"]
        + value["seen (days)", None] * whole["seen"].map(lambda day: (day - pd.Timestamp(0).date()).days)
        + whole["ward"].map(lambda ward: value["ward", ward])
    )
    predicted = tabular.predict(result, path)["probability_yes"][whole.index]
    np.testing.assert_allclose(predicted, 1 / (1 + np.exp(-odds)), rtol=1e-9)


def test_the_sites_tallies_add_up_to_scikit_learns_figures(fitted):
    frame, path, result = fitted
    federation, test = prepare(path), held_out(result, frame)
    encoding = federation.encoding
    total = tabular.add_tallies(
        tabular.tally(outputs_of(result.model, x, encoding), y, encoding) for x, y in federation.test
    )
    predicted, truth = tabular.predict(result, path)[test], frame["readmitted"][test]
    auc = metrics.roc_auc_score(truth, predicted["probability_yes"])
    expected = {"Accuracy": metrics.accuracy_score(truth, predicted["prediction"]), "AUC": auc}
    assert tabular.scores(total, encoding) == pytest.approx(expected, abs=1e-3)
    assert result.notes["table"]["metrics"]["AUC"] == pytest.approx(auc)
    bins = pd.DataFrame(result.notes["table"]["calibration"])
    assert bins["rows"].min() >= 10
    assert bins["rows"] @ bins["observed"] == pytest.approx((truth == "yes").sum())
    assert bins["rows"] @ bins["predicted"] == pytest.approx(predicted["probability_yes"].sum())


def test_regression_answers_in_the_targets_units(fitted):
    frame, path, _ = fitted
    result = tabular.fit(path, target="age", client_column="hospital")
    predicted = tabular.predict(result, path)["prediction"]
    assert tabular.evaluate(result, path) == pytest.approx(
        {
            "R squared": metrics.r2_score(frame["age"], predicted),
            "RMSE": metrics.root_mean_squared_error(frame["age"], predicted),
            "MAE": metrics.mean_absolute_error(frame["age"], predicted),
        }
    )
    assert predicted.mean() == pytest.approx(frame["age"].mean(), abs=2)


def test_predictions_keep_order_and_count_and_need_only_the_features(fitted, tmp_path):
    frame, path, result = fitted
    everyone = tabular.predict(result, path)
    new = frame[["ward", "seen", "cost", "age"]].iloc[[5, 1, 3, 3]].assign(id=["007", "b", "c", "d"])
    new.iloc[3, :4] = ["Unheard of", None, None, np.nan]
    predicted = tabular.predict(result, saved(new, tmp_path / "new.csv"), keep=["id"])
    assert predicted["id"].tolist() == ["007", "b", "c", "d"]
    pd.testing.assert_frame_equal(predicted.iloc[:3, 1:], everyone.iloc[[5, 1, 3]].reset_index(drop=True))
    assert predicted.iloc[3, 2:].sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"age": "old"}, "'old' in column 'age' is not a plain number"),
        ({"seen": 45300}, "'seen' is not a date"),
    ],
)
def test_new_rows_must_have_the_kinds_of_training(fitted, tmp_path, change, message):
    frame, _, result = fitted
    with pytest.raises(fp.InputError, match=message):
        tabular.predict(result, saved(frame[:1].assign(**change), tmp_path / "new.csv"))


def test_one_new_date_is_read_as_trainings_dates_were(fitted, tmp_path):
    frame = fitted[0].assign(seen=fitted[0]["seen"].map("{:%m/%d/%Y}".format))
    result = tabular.fit(saved(frame, tmp_path / "us.csv"), **COLUMNS)
    american, iso = (
        tabular.predict(result, saved(frame[:1].assign(seen=day), tmp_path / "new.csv"))
        for day in ("02/11/2024", "2024-02-11")
    )
    pd.testing.assert_frame_equal(american, iso)


def test_no_rare_text_reaches_the_run_folder(tmp_path):
    frame = visits().assign(name=[f"Patient{n}x" for n in range(300)])
    frame.loc[:8, "ward"] = "Mayorsuite"
    folder = tabular.fit(saved(frame, tmp_path / "all.csv"), **COLUMNS).save(tmp_path / "run")
    assert json.loads((folder / "run.json").read_text())["notes"]["encoding"]["columns"][-1]["other"]
    for file in folder.iterdir():
        assert b"mayorsuite" not in file.read_bytes().lower()
        assert b"patient1" not in file.read_bytes().lower()
