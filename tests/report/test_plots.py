import io

import example_runs
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from fedpoint.errors import InputError
from fedpoint.report.curves import band, quantiles_of
from fedpoint.report.plots import plot_curves


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_band_holds_numpys_quantiles():
    history = example_runs.history(trials=7)
    curve = band(history.sample(frac=1, random_state=0), "distance")
    expected = np.quantile(history["distance"].to_numpy().reshape(7, 9), [0.1, 0.5, 0.9], axis=0)
    np.testing.assert_allclose(curve[["low", "median", "high"]].T, expected)
    assert curve["x"].tolist() == list(range(9))


def test_quantiles_skip_nan_and_allow_infinity():
    values = np.array([[1, np.nan, 3], [1, 2, np.inf], [np.nan] * 3])
    np.testing.assert_equal(
        quantiles_of(values, [0.5, 0.9]), [[2, 2, np.nan], [2.8000000000000003, np.inf, np.nan]]
    )


def test_bytes_add_up_over_unmeasured_rounds_and_ended_trials_keep_their_value():
    history = pd.DataFrame(
        {
            "trial": [0, 0, 0, 0, 1, 1],
            "round": [0, 1, 2, 3, 0, 1],
            "loss": [8, 6, np.nan, 2, 8, 4],
            "bytes_up": [0, 1, 1, 1, 0, 1],
            "bytes_down": [0, 10, 10, 10, 0, 10],
        }
    )
    curve = band(history, "loss", "bytes")
    assert curve["x"].tolist() == [0, 11, 33] and curve["median"].tolist() == [8, 5, 3]


def test_long_histories_are_thinned_but_keep_both_ends():
    curve = band(example_runs.history(2, 5000), "distance", points=100)
    assert len(curve) <= 100 and curve.index[:2].tolist() == [0, 1] and curve.index[-1] == 5000


@pytest.mark.parametrize(("x", "step"), [("round", 1), ("bytes", 4000)])
def test_the_guarantee_is_drawn_over_distance_only(x, step):
    guarantee = example_runs.guarantee(20)
    figure = example_runs.result(prove=lambda delta: guarantee).plot(x=x)
    assert [ax.get_ylabel() for ax in figure.axes] == ["train_loss", "test_loss", "test_accuracy", "distance"]
    assert [len(ax.lines) for ax in figure.axes] == [1, 1, 1, 3]
    assert [ax.get_yscale() for ax in figure.axes] == ["linear", "linear", "linear", "log"]
    _, quantile, rms = figure.axes[3].lines
    np.testing.assert_array_equal(quantile.get_xydata().T, [step * np.arange(9), guarantee["quantile"][:9]])
    np.testing.assert_array_equal(rms.get_ydata(), guarantee["rms"][:9])


def test_an_iteration_is_plotted_against_steps():
    history = example_runs.history()[["trial", "round", "distance"]].rename(columns={"round": "step"})
    (ax,) = plot_curves(history, guarantee=example_runs.guarantee().rename(columns={"round": "step"})).axes
    assert ax.get_xlabel() == "step" and len(ax.lines) == 3


def test_variants_get_a_curve_each_and_the_clock_is_an_axis():
    history = example_runs.history(4).assign(
        variant=lambda h: h["trial"] // 2, clock=lambda h: h["round"] / 2
    )
    figure = plot_curves(history, x="clock")
    assert len(figure.axes) == 4 and legend(figure.axes[0]) == ["variant 0", "variant 1"]
    np.testing.assert_array_equal(figure.axes[1].lines[0].get_xdata(), np.arange(9) / 2)


def test_names_stay_text():
    names = ["_private", r"$\nonsense$", "costs $5 or $6"]
    history = pd.concat(example_runs.history().assign(method=name, **{"$x^$": 1.0}) for name in names)
    figure = plot_curves(history, "$x^$")
    assert legend(figure.axes[0]) == names
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    assert all(f">{name}</text>" in svg.getvalue() for name in [*names, "$x^$"])


def test_a_run_that_blows_up_does_not_flatten_the_others():
    good = example_runs.history()
    bad = good.assign(test_loss=0.7 * 1e30 ** good["round"])
    (ax,) = plot_curves({"good": good, "bad": bad, "unmeasured": good[["trial", "round"]]}, "test_loss").axes
    assert legend(ax) == ["good", "bad"] and ax.get_ylim()[1] < 3


def test_plots_need_no_pyplot_and_can_use_your_axes():
    before = dict(matplotlib.rcParams)
    figure = example_runs.result().plot("test_loss")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.canvas.manager is None and dict(matplotlib.rcParams) == before
    ax = Figure().add_subplot()
    assert example_runs.result().plot("test_loss", ax=ax, log=True) is ax.figure
    assert len(ax.lines) == 1 and ax.get_yscale() == "log"


@pytest.mark.parametrize(
    ("history", "arguments", "message"),
    [
        (example_runs.history(), {"y": "accuracy"}, "test_accuracy"),
        (example_runs.history(), {"x": "time"}, "'seconds'"),
        (example_runs.history(), {"ax": Figure().add_subplot()}, "one column"),
        (example_runs.history(), {"quantiles": (10, 90)}, "quantile"),
        (example_runs.history(rounds=0)[["trial", "round", "train_loss"]], {}, "nothing to plot"),
        (pd.concat([example_runs.history()] * 2), {}, "`method` column"),
        ({}, {"y": "distance"}, "nothing to plot"),
    ],
)
def test_mistakes_are_named(history, arguments, message):
    with pytest.raises(InputError, match=message):
        plot_curves(history, **arguments)
