"""Tests of `compress_layers` with a compressor that is not a pruning method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.compression.calibration import (
    Calibration,
    LayerCompressor,
    compress_experts,
    compress_layers,
)
from tests.compression.models import sample_correlated, sample_normal
from tests.helpers import assert_close

STEP = 0.25
X = sample_correlated(128, 8)
PARAMS = {
    "w1": sample_normal(8, 8) / 2,
    "b1": sample_normal(8),
    "w2": sample_normal(8, 8, seed=1),
    "b2": sample_normal(8, seed=1),
}


def apply_mlp(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def round_to_grid(x):
    return np.round(np.asarray(x) / STEP) * STEP


class GridRounder(LayerCompressor):
    """Rounds each weight to a multiple of `STEP`, and corrects the mean error in the bias."""

    def __init__(self, calibration):
        self.layers = calibration.select_layers()

    def compress_layer(self, layer, kernel, statistics):
        assert jax.config.jax_default_matmul_precision == "highest"
        rounded = round_to_grid(kernel)
        return rounded, statistics.compute_bias_shift(kernel, rounded)


class ExpertRounder(GridRounder):
    """Rounds only the experts that enough calibration rows reach."""

    def __init__(self, calibration):
        super().__init__(calibration)
        self.analysis = calibration.analyze_sensitivity(self.layers, "They are not rounded.")

    def compress_layer(self, layer, kernel, statistics):
        coverage = self.analysis.layers[layer.index].coverage

        def round_expert(expert, expert_statistics):
            weights = np.asarray(kernel)[coverage.expert_indices[expert]]
            return weights if expert_statistics is None else round_to_grid(weights)

        return compress_experts(round_expert, kernel, statistics, coverage)


def round_model(*arguments, rounder_class=GridRounder, progress=False, **options):
    calibration = Calibration("round_model", *arguments, **options)
    return compress_layers(calibration, rounder_class(calibration), progress)


def test_kernels_are_rounded_and_biases_cancel_mean_error(capsys):
    with jax.default_matmul_precision("bfloat16"):
        result = round_model(apply_mlp, PARAMS, [X[:64], X[64:]], progress=True)
    rounded = PARAMS | {name: round_to_grid(PARAMS[name]) for name in ("w1", "w2")}
    np.testing.assert_array_equal([result["w1"], result["w2"]], [rounded["w1"], rounded["w2"]])
    corrected, uncorrected = (
        np.linalg.norm((apply_mlp(x, X) - apply_mlp(PARAMS, X)).mean(0))
        for x in (result, rounded)
    )
    assert corrected < 0.01 * uncorrected
    assert "2/2" in capsys.readouterr().err


def test_where_selects_layers_and_mask_excludes_padding():
    padded = np.concatenate([X[:64], np.full((64, 8), np.nan, np.float32)])
    result = round_model(
        apply_mlp, PARAMS, [padded], where="w2", mask=lambda x: x[:, 0] < np.inf
    )
    assert result["w1"] is PARAMS["w1"] and result["b1"] is PARAMS["b1"]
    assert_close(result, round_model(apply_mlp, PARAMS, [X[:64]], where="w2"), atol=1e-5)


def test_undersampled_expert_gets_no_statistics(caplog):
    def apply_mixture(kernels, x, gates):
        return ((gates.T[:, :, None] * x) @ kernels).sum(0)

    kernels, gates = sample_normal(2, 8, 8), np.eye(2, dtype=np.float32)[[0] * 124 + [1] * 4]
    result = round_model(apply_mixture, kernels, [(X, gates)], rounder_class=ExpertRounder)
    np.testing.assert_array_equal(result, np.stack([round_to_grid(kernels[0]), kernels[1]]))
    assert "expert 1 of '(array)' (4 rows). They are not rounded." in caplog.text


@pytest.mark.parametrize(
    ("params", "batches", "where", "message"),
    [
        (PARAMS, [], None, "round_model got no batches"),
        (PARAMS | {"b1": PARAMS["b1"] * np.inf}, [X], None, "round_model got NaN or inf"),
        (PARAMS, [X], "b1", "round_model found no supported kernel. 'b1'"),
    ],
)
def test_errors_name_caller(params, batches, where, message):
    with pytest.raises(ValueError, match=message):
        round_model(apply_mlp, params, batches, where=where)


def test_traced_params_raise():
    with pytest.raises(TypeError, match=r"round_model needs concrete params.*outside jit"):
        jax.jit(lambda params: round_model(apply_mlp, params, [X]))(PARAMS)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda kernel, shift: (kernel * np.nan, shift), "kernel of 'w1'.* nan"),
        (lambda kernel, shift: (kernel[0], shift), r"shape \(1, 8, 8\), got shape \(8, 8\)"),
        (lambda kernel, shift: (kernel, 0), r"bias change of 'w1'.* got shape \(\)"),
    ],
)
def test_invalid_compressor_result_raises(corrupt, message):
    class InvalidRounder(GridRounder):
        def compress_layer(self, *arguments):
            return corrupt(*super().compress_layer(*arguments))

    with pytest.raises(ValueError, match=message):
        round_model(apply_mlp, PARAMS, [X], rounder_class=InvalidRounder)
