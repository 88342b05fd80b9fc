import json

import numpy as np
import pandas as pd
import pytest
from visits import saved

from fedpoint import InputError
from fedpoint.data import tables
from fedpoint.data.tables import TableOptions, limits


def over_the_wire(value):
    return json.loads(json.dumps(value, allow_nan=False))


@pytest.fixture
def site(tmp_path):
    def read(columns, **options):
        options = TableOptions(target="y", **options)
        path = saved(pd.DataFrame(columns), tmp_path / "site.csv")
        return tables.read_table(path, options), options

    return read


@pytest.fixture
def merged(site):
    """The encoding of sites whose rows are all training rows."""

    def merge(*sites, **options):
        read = [site(columns, **options) for columns in sites]
        summaries = {f"site {number}": tables.summarize(*pair) for number, pair in enumerate(read)}
        return over_the_wire(tables.merge(over_the_wire(summaries), read[0][1]))

    return merge


def test_features_by_hand(site, merged):
    first = {"dose": [1] * 10 + [None] * 2, "ward": ["b"] * 10 + ["a", "rare"], "y": ["no", "yes"] * 6}
    second = {"Ward": ["A"] * 10, "y": ["Yes"] * 10, "dose": [5] * 10}
    encoding = merged(first, second)
    assert (encoding["task"], encoding["target"]["labels"], encoding["l2"]) == (
        "binary",
        ["no", "Yes"],
        1 / 22,
    )
    new, _ = site(
        {"dose": [7, None, 3, 3], "ward": ["a", "unseen", None, "b"], "y": ["YES", "no", "no", "what"]}
    )
    x, y = tables.encode(new, encoding)
    # The doses have mean 3 and deviation 2. Features: dose, its absence, ward a, ward b, any other ward.
    assert x.tolist() == [[2, 0, 1, 0, 0], [0, 1, 0, 0, 1], [0, 0, 0, 0, 0]]
    assert y.tolist() == [1, 0, 0]


def test_pooled_scaling_survives_a_large_offset(merged):
    values = 1e9 + np.random.default_rng(0).normal(size=60)
    encoding = merged({"x": values[:20], "y": values[:20]}, {"x": values[20:], "y": values[20:]})
    for scaled in (encoding["columns"][0], encoding["target"]):
        assert scaled["mean"] == pytest.approx(values.mean(), rel=1e-15)
        assert scaled["scale"] == pytest.approx(values.std(), rel=1e-6)


def test_a_summary_holds_no_row(site):
    columns = {
        "y": [*range(101, 115), 987],
        "weight": [*np.linspace(60, 70, 14), 333.25],
        "rare test": [4242.5] + [None] * 14,
        "note": ["usual"] * 10 + ["the mayor"] * 5,
    }
    text = json.dumps(tables.summarize(*site(columns)))
    assert "usual" in text
    for secret in ("mayor", "333.25", "4242.5", '"987"', '"101"'):
        assert secret not in text


def test_one_patients_many_visits_are_not_a_common_category(site):
    columns = {"patient": ["p"] * 12 + list("abcdefghij"), "job": ["mayor"] * 12 + ["clerk"] * 10, "y": 1}
    assert list(tables.summarize(*site(columns, group="patient"))["columns"]["job"]["categories"]) == [
        "clerk"
    ]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", [f"P{row % 5}x" for row in range(600)]),
        ("PatientNbr", np.arange(600) % 30 + 7000),
        ("Last name", ["Aa", "Bb"] * 300),
        ("subject", np.arange(600) % 30),
        ("household_id", np.arange(600) % 60),
        ("encounter", np.arange(600)),
        ("pseudonym", ["often"] * 15 + [f"P{row}x" for row in range(585)]),
    ],
)
def test_an_id_that_many_rows_share_is_no_feature_and_is_not_named(name, values, site, merged):
    columns = {name: values, "visit_no": np.arange(600) % 60, "y": ["no", "yes"] * 300}
    assert not tables.summarize(*site(columns))["columns"][name.lower()].get("categories")
    assert [column["name"] for column in merged(columns)["columns"]] == ["visit_no"]


def test_codes_are_categories_and_each_columns_reading_is_stated(merged):
    columns = dict.fromkeys(
        ("ZIP", "ward_id", "DiagnosisCode", "lines_of_code", "id"), ["02139", "10001"] * 10
    )
    encoding = merged(columns | {"y": ["no", "yes"] * 10}, categorical=["id"])
    assert encoding["columns"][-1]["categories"] == ["02139", "10001"]
    assert encoding["rules"] == [
        "Read as categories: 'DiagnosisCode', 'id', 'ward_id', 'ZIP'.",
        "Read as quantities (see --categorical): 'lines_of_code'.",
    ]


def test_a_code_that_lost_its_leading_zeros_is_still_known(site, merged):
    encoding = merged({"zip": ["02139", "10001"] * 10, "y": ["no", "yes"] * 10})
    for codes, features in ((["2139", "10001"], [[1, 0], [0, 1]]), (["2139", "02139"], [[0, 0], [1, 0]])):
        assert tables.encode_features(site({"zip": codes, "y": "no"})[0], encoding).tolist() == features


def test_a_site_that_spells_both_labels_its_own_way_is_refused(merged):
    sites = [{"x": range(20), "y": labels * 10} for labels in (["no", "yes"], ["N", "Y"], ["no", "yes"])]
    with pytest.raises(InputError, match=r"'site 1' the target is 'N', 'Y'.*--task classification"):
        merged(*sites)
    assert len(merged(*sites, task="classification")["target"]["labels"]) == 4


def test_the_encoding_gives_no_small_count_away(merged):
    encoding = merged({"ward": ["a"] * 23 + ["b"] * 14 + ["rare", None, None], "y": ["no", "yes"] * 20})
    assert encoding["columns"][0]["rows"] == [20, 10, 0, 0]


def test_ids_and_useless_columns_are_left_out_and_named(merged):
    count = np.arange(40)
    columns = {"": count, "Patient ID": count, "name": [f"P{n}" for n in count], "same": 0.1, "blank": None}
    encoding = merged(columns | {"body mass index": count, "y": count % 2})
    assert [column["name"] for column in encoding["columns"]] == ["body mass index"]
    rules = " ".join(encoding["rules"])
    for words in ("an id: 'name', 'Patient ID'", "constant: 'same'", "empty: 'blank'", "no name"):
        assert words in rules


def test_a_column_that_one_site_leaves_blank(site, merged):
    blank = {"ward": [None] * 10, "y": [0, 1] * 5}
    encoding = merged(blank, {"ward": ["a"] * 10, "y": [0, 1] * 5})
    assert tables.encode(site(blank)[0], encoding)[0].tolist() == [[0, 1]] * 10


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"dose": ["low"] * 10}, "numbers at 'site 0' but text at 'site 1'"),
        ({"doses": range(10)}, "'site 1' has no column 'dose'. The nearest names are 'doses'"),
    ],
)
def test_sites_that_disagree(merged, other, message):
    with pytest.raises(InputError, match=message):
        merged({"dose": range(10), "y": [0, 1] * 5}, other | {"y": [0, 1] * 5})


@pytest.mark.parametrize(
    ("y", "options", "task", "labels"),
    [
        ([-1, 1] * 20, {}, "binary", ["-1", "1"]),
        (["01", "02"] * 20, {"positive": "01"}, "binary", ["02", "01"]),
        (["well"] * 38 + ["sick"] * 2, {"positive": "Sick"}, "binary", ["well", "sick"]),
        ([10, 9, 200, 9] * 10, {}, "multiclass", ["9", "10", "200"]),
        ([1, 2, 3, 4] * 10, {"task": "regression"}, "regression", None),
        ([0.5, 1, 1.5, 2] * 10, {}, "regression", None),
        (range(40), {}, "regression", None),
        ([0] * 26 + list(range(100, 114)), {}, "regression", None),
    ],
)
def test_the_task_follows_from_the_target(merged, y, options, task, labels):
    encoding = merged({"x": np.arange(40) % 7, "y": y}, **options)
    assert (encoding["task"], encoding["target"].get("labels")) == (task, labels)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (["yse"] + ["yes", "no", "no"] * 13, {}, "under 10 training rows have: 'yse'"),
        ([999] + [0, 1, 1] * 13, {}, "mostly '0', '1', with a few other values"),
        (["yes"] * 40, {}, "nothing to learn"),
        ([f"P{n}" for n in range(40)], {}, "like an id"),
        (["yes", "no"] * 20, {"positive": "si"}, "--positive 'si'.*'no', 'yes'"),
        (["yes", "no"] * 20, {"task": "regression"}, "regression needs numbers"),
        (["2024-01-01"] * 40, {}, "holds dates"),
    ],
)
def test_a_doubtful_target_is_refused(merged, y, options, message):
    with pytest.raises(InputError, match=message):
        merged({"x": np.arange(40) % 7, "y": y}, **options)


@pytest.mark.parametrize("limit", ["CATEGORIES", "FEATURES", "ENCODED_CELLS"])
def test_limits_name_the_column(merged, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match=r"(?=.*limit of 2)(?=.*'ward')"):
        merged({"ward": list("abc") * 10, "y": [0, 1] * 15})


def test_the_split_is_even_over_labels_and_follows_the_seed(site):
    table, options = site({"x": 1, "y": [0] * 90 + [1] * 10 + [None] * 5})
    train, test = tables.split_rows(table, options, 0, "north")
    assert sorted([*train.rows, *test.rows]) == list(range(100))
    assert np.bincount(test.values("y").astype(int)).tolist() == [18, 2]
    assert test.rows.tolist() == tables.split_rows(table, options, 0, "North")[1].rows.tolist()
    assert test.rows.tolist() != tables.split_rows(table, options, 1, "north")[1].rows.tolist()


def test_a_patient_is_on_one_side_at_every_site(site):
    sides = [set(), set()]
    for name, patients in (("north", np.arange(600) // 3), ("west", np.arange(300)[::-1])):
        table, options = site({"patient": patients, "y": 1}, group="patient")
        for side, part in zip(sides, tables.split_rows(table, options, 0, name), strict=True):
            side.update(patients[part.rows])
    assert not sides[0] & sides[1]
    assert 40 <= len(sides[1]) <= 80
