import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxreg
from jaxreg import linear, plot
from tests.helpers import assert_close, compute_squared_error
from tests.training.problem import START, X, Y, make_lasso_adam, run_fit, run_grid_search
from tests.tuning.searches import minimize_score

plt.switch_backend("agg")
INVALID_MATHTEXT = r"_cost in $\nonsense$"


@pytest.fixture(autouse=True)
def draw_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_validation_curve():
    result = run_grid_search(strengths=[5.0, 0.0, 0.05], validation=None, folds=3)
    ax = plt.subplots()[1]
    assert plot.validation_curve(result, ax) is ax
    assert_close(
        ax.lines[1].get_xydata(), np.c_[[0, 0.05, 5], result.validation_loss[[1, 2, 0]]]
    )
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_close(band.max(), max(result.validation_loss + result.standard_error))
    assert ax.get_xscale() == "symlog"


def test_validation_curve_selects_setting():
    grid = jaxreg.grid(**{INVALID_MATHTEXT: [0.01, 0.1, 1], "other": [0, 1]})
    result = run_grid_search(
        make_tx=lambda s: make_lasso_adam(s[INVALID_MATHTEXT] + s["other"]), strengths=grid
    )
    assert (
        len(plot.validation_curve(result, setting=INVALID_MATHTEXT).lines[0].get_xdata()) == 3
    )
    with pytest.raises(ValueError, match="setting="):
        plot.validation_curve(result)


def test_learning_curves():
    result = run_fit(epochs=200, early_stopping=jaxreg.EarlyStopping(3))
    ax = plot.learning_curves(result)
    assert_close(ax.lines[1].get_ydata(), result.history["validation_loss"])
    assert get_legend_texts(ax)[2:] == [f"kept: epoch {result.best_index + 1}", "early stopped"]


def test_coefficient_paths():
    result = linear.cross_validate(
        pd.DataFrame(X).rename(columns={0: INVALID_MATHTEXT}), Y, jaxreg.L1
    )
    assert INVALID_MATHTEXT in get_legend_texts(plot.coefficient_path(result))
    assert plot.validation_curve(result).get_xscale() == "log"
    ax = plot.coefficient_path(
        jaxreg.regularization_path(compute_squared_error, START, jaxreg.L1, (X, Y))
    )
    assert_close(
        ax.lines[get_legend_texts(ax).index("w[2]")].get_ydata(),
        result.coef[:, 2],
        atol=1e-3,
    )


def test_sparsity_by_layer():
    ax = plot.sparsity_by_layer({INVALID_MATHTEXT: np.eye(4), "bias": np.zeros(4)})
    assert [bar.get_width() for bar in ax.patches] == [0.75]
    assert ax.get_yticklabels()[0].get_text() == INVALID_MATHTEXT


def test_coefficient_path_labels_classes():
    names = np.array(["low", "mid", "top"])[np.digitize(X[:, 0], [-0.5, 0.5])]
    path = linear.path(X[:, :1], names, jaxreg.L1, [0.1, 0.01], family="multinomial")
    assert {"x0 for low", "x0 for top"} <= set(get_legend_texts(plot.coefficient_path(path)))


def test_diagnosis_panels():
    name = r"$\undefined{rate$"
    space = {"a": jaxreg.between(0, 1), name: jaxreg.between(1, 2)}
    result = minimize_score(
        lambda s: jnp.where(s["a"] > 0.5, jnp.nan, (s["a"] - 0.3) ** 2 - s[name]),
        space,
        14,
        diagnose=True,
    )
    figure = plot.diagnosis(result)
    figure.canvas.draw()
    trials, _, effects, ranges = figure.axes
    lines = {line.get_label(): line for line in trials.lines}
    assert lines["diverged"].get_xdata().tolist() == np.flatnonzero(result.diverged).tolist()
    assert lines["no regularization"].get_ydata()[0] == result.diagnosis.unregularized_score
    assert effects.patches[0].get_width() == result.diagnosis.effects[name].gain
    assert ranges.get_yticklabels()[0].get_text() == f"{name} 2 (edge)"
    assert len(plot.validation_curve(result, setting="a").lines[1].get_xdata()) == 14
    with pytest.raises(ValueError, match="no diagnosis"):
        plot.diagnosis(run_grid_search())
