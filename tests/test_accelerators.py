"""Tests of GPU and TPU support that need no accelerator.

They inspect the programs that are lowered for these platforms, and run the GPU branches on the
CPU. A *case* is a tuple of a function and its arguments.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxreg
from jaxreg import L1, L2, augment, linear
from jaxreg.augment._resampling import _interpolate_bilinear
from jaxreg.augment._warp import Warp, compute_source_coordinates
from jaxreg.layers import linen
from jaxreg.layers import nnx as nnx_layers
from jaxreg.training import _host_loop
from jaxreg.tuning import _compiled_sweep
from tests.helpers import apply_step, assert_close, compute_squared_error, make_regression
from tests.marks import mark_slow_except
from tests.training.problem import compute_plain_loss, run_fit

RNG = np.random.default_rng(0)
KEY, ADAM = jax.random.key(0), optax.adam(1e-2)
X, Y = (jnp.asarray(x, jnp.float32) for x in make_regression(40, 8, 3))
IMAGES = jnp.asarray(RNG.random((4, 12, 10, 3)), jnp.float32)
LINEAR_PARAMS = {"w": jnp.zeros(8), "b": jnp.zeros(())}
MLP_PARAMS = [
    {"kernel": jnp.asarray(RNG.normal(size=x), jnp.float32), "bias": jnp.zeros(x[1])}
    for x in [(8, 16), (16, 4)]
]
PENALTIES = [
    L1(0.1),
    L2(0.1),
    jaxreg.GroupLasso(0.1),
    jaxreg.LogSum(0.1, 1.0),
    jaxreg.MCP(0.1),
    jaxreg.SCAD(0.1),
    jaxreg.Orthogonal(0.1),
    jaxreg.NonNegative(),
    jaxreg.Box(-1.0, 1.0),
    jaxreg.MaxNorm(1.0),
    jaxreg.Custom(lambda params: jnp.sum(params[0]["kernel"] ** 4)),
]


def apply_mlp(params, x):
    x = jax.nn.relu(x @ params[0]["kernel"] + params[0]["bias"])
    return x @ params[1]["kernel"] + params[1]["bias"]


def make_optimizer_case(tx):
    return lambda params: apply_step(tx, params, tx.init(params), params), MLP_PARAMS


def make_augmentation_case(step):
    def augment_float_and_uint8(key, x):
        masks = (x[..., 0] > 0.5).astype(jnp.int32)
        uint8_images = (255 * x).astype(jnp.uint8)
        return step(key, x), augment.Pipeline(step, mask_fill=0)(key, uint8_images, masks)

    return augment_float_and_uint8, KEY, IMAGES


def make_solver_case(solve, **options):
    return lambda x, y: solve(x, y if not options else 1.0 * (y > 1), **options), X, Y


def make_compact_case():
    pruned = jaxreg.prune(apply_mlp, MLP_PARAMS, [X], 0.5, structure="units")
    model = jaxreg.compact(apply_mlp, pruned, X)
    return model.apply, model.params, X


STEPS = [
    augment.Flip(),
    augment.Rotate(15),
    augment.Zoom(0.9, 1.1),
    augment.Shift(0.1),
    augment.Shear(10),
    augment.Crop(8),
    augment.Crop(8, scale=(0.5, 1.0), antialias=True),
    augment.Distort(1.0),
    augment.Brightness(0.1),
    augment.Contrast(0.1),
    augment.Saturation(0.1),
    augment.Noise(0.1),
    augment.Erase(),
    augment.Sharpness(0.5),
    augment.Posterize(4),
    augment.Solarize(0.5),
    augment.AutoContrast(),
    augment.Equalize(),
    augment.OneOf(augment.Flip(), augment.Noise(0.1)),
    augment.TrivialAugment(),
    augment.RandAugment(),
]
STRUCTURES = None, "2:4", (2, 2), "units"
FEATURES = {
    **{
        f"proximal {x!r}"[:40]: lambda x=x: make_optimizer_case(jaxreg.proximal(ADAM, x))
        for x in PENALTIES
    },
    **{
        f"{i} {type(x).__name__}": lambda x=x: make_augmentation_case(x)
        for i, x in enumerate(STEPS)
    },
    **{
        f"sparsify {x}": lambda x=x: make_optimizer_case(
            jaxreg.sparsify(ADAM, 0.5, 100, structure=x, where="0/kernel" if x else None)
        )
        for x in STRUCTURES
    },
    "sparsify, tied": lambda: make_optimizer_case(
        jaxreg.sparsify(ADAM, 0.5, 100, structure=jaxreg.find_units(apply_mlp, MLP_PARAMS, X))
    ),
    "transformations": lambda: make_optimizer_case(
        optax.chain(
            jaxreg.penalize(L2(0.1)),
            ADAM,
            jaxreg.decay(L2(0.1), 1e-2),
            jaxreg.shrink(L1(0.1), 1e-2),
        )
    ),
    "decoupled": lambda: make_optimizer_case(
        jaxreg.decoupled(ADAM, L2(0.1), 1e-2, cautious=True)
    ),
    "keep_zeros": lambda: make_optimizer_case(jaxreg.keep_zeros(ADAM)),
    "penalties": lambda: (
        lambda p: [(x(p), x.violation(p), x.has_prox and x.prox(p, 0.1)) for x in PENALTIES],
        MLP_PARAMS,
    ),
    "objective": lambda: (
        jax.grad(jaxreg.objective(compute_squared_error, L2(0.1))),
        LINEAR_PARAMS,
        X,
        Y,
    ),
    "minimize": lambda: (
        jax.grad(
            lambda s: jaxreg.minimize(
                compute_squared_error, LINEAR_PARAMS, L1(s), (X, Y)
            ).params["b"]
        ),
        0.1,
    ),
    "regularization_path": lambda: make_solver_case(
        lambda *args: (
            jaxreg.regularization_path(compute_squared_error, LINEAR_PARAMS, L1, args).params
        )
    ),
    "linear.fit": lambda: make_solver_case(lambda x, y: linear.fit(x, y, L1(0.1)).predict(x)),
    "linear.path": lambda: make_solver_case(
        lambda x, y, **options: linear.path(x, y, L1, **options).coef, family="binomial"
    ),
    "linear.path, wide": lambda: make_solver_case(
        lambda x, y: linear.path(jnp.tile(x, (4, 16)), jnp.tile(y, 4), L1).coef
    ),
    "dropout": lambda: (
        lambda key, x: (
            jaxreg.dropout(key, x, 0.1),
            linen.Dropout(0.1, deterministic=False).apply({}, x, rngs={"dropout": key}),
            nnx_layers.Dropout(0.1, rngs=nnx.Rngs(key))(x),
        ),
        KEY,
        X,
    ),
    "mixing": lambda: (
        lambda key, x: [
            mix(key, x, jnp.arange(4), num_classes=4) for mix in (augment.mixup, augment.cutmix)
        ],
        KEY,
        IMAGES,
    ),
    "EarlyStopping": lambda: (
        lambda p: (stopper := jaxreg.EarlyStopping()).update(stopper.init(p), 1.0, p),
        MLP_PARAMS,
    ),
    "unpack": lambda: (jaxreg.unpack, jaxreg.pack(L1(1.0).prox(MLP_PARAMS, 1.0))),
    "compact": make_compact_case,
}


def export_program(platform, function, *args):
    """Return the StableHLO text for `platform`. The export raises on a host callback."""
    leaves, structure = jax.tree.flatten(args)

    def call_flat(*leaves):
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    with jax.default_matmul_precision("default"):
        return jax.export.export(jax.jit(call_flat), platforms=[platform])(
            *leaves
        ).mlir_module()


def find_low_precision_matmuls(text):
    """Return the float32 products that an accelerator may compute in TF32 or bfloat16."""
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return [x for x in products if "f32" in x and "HIGHEST" not in x]


def test_minimize_evaluates_loss_at_default_precision_on_cpu():
    """Under HIGHEST, XLA compiles the loss's matrix-vector products to slow loops."""

    def solve_lasso(x):
        return jaxreg.minimize(lambda w: (x @ w - 1) ** 2, jnp.zeros(7), L1(0.1)).params

    text = export_program("cpu", solve_lasso, jnp.ones((33, 7)))
    products = re.findall(r"stablehlo\.dot_general.*33x7xf32.*", text)
    assert products and not any("HIGHEST" in x for x in products)


@pytest.mark.parametrize("name", mark_slow_except(FEATURES, list(FEATURES)[::4]))
def test_feature_lowers_without_callback_or_low_precision_matmul(name):
    call = FEATURES[name]()
    for platform in ("cuda", "tpu"):
        # A compact model and an objective keep the matmul precision of the user's function.
        uses_caller_precision = name in ("compact", "objective")
        assert (
            bool(find_low_precision_matmuls(export_program(platform, *call)))
            == uses_caller_precision
        )


def test_sparsify_has_no_while_loop_on_gpu():
    for name in (x for x in FEATURES if x.startswith("sparsify")):
        functions = export_program("cuda", *FEATURES[name]()).split("func.func private ")
        # The decomposition of cumsum contains a while loop, which XLA does not execute.
        assert not any("stablehlo.while" in x for x in functions if "@chlo.scan" not in x[:10])


@pytest.fixture
def enable_gpu_branches(monkeypatch):
    """Yield a function that makes later calls take the GPU branches on the CPU."""

    def call_gpu_branch(*args, default=None, **branches):
        return branches.get("cuda", default)(*args)

    def enable_branches():
        monkeypatch.setattr(jax.lax, "platform_dependent", call_gpu_branch)
        monkeypatch.setattr(_host_loop, "_has_fast_while_loop", lambda _: False)
        jax.clear_caches()

    yield enable_branches
    jax.clear_caches()


@pytest.mark.parametrize("steps", mark_slow_except([1, 100], [100]))
def test_unrolled_threshold_search_matches_loop(enable_gpu_branches, steps):
    params_with_ties = jax.tree.map(jnp.round, MLP_PARAMS)
    function, _ = make_optimizer_case(jaxreg.sparsify(ADAM, 0.6, steps))
    expected = jax.jit(function)(params_with_ties)
    enable_gpu_branches()
    assert_close(jax.jit(function)(params_with_ties), expected)


@pytest.mark.parametrize("border", ["constant", "nearest", "reflect"])
def test_per_channel_interpolation_matches_per_pixel(border):
    displacements = jnp.asarray(RNG.normal(size=(4, 2, 3, 3)), jnp.float32)
    warps = [Warp((9, 14), ((0.9, 0.4), (-0.4, 0.9)), (1.0, -2.0), displacements)]
    by_pixel, by_channel = (
        _interpolate_bilinear(
            IMAGES,
            compute_source_coordinates(warps, (12, 10), float, n),
            n,
            border,
            (0.1, 0.2, 0.3),
        )
        for n in (1, 3)
    )
    assert_close(by_channel, by_pixel)


def test_queued_epochs_match_device_loop(enable_gpu_branches):
    def run_fits():
        stopper = jaxreg.EarlyStopping(patience=2, min_delta=0.3)
        return [
            run_fit(compute_plain_loss, epochs=3),
            run_fit(compute_plain_loss, epochs=50, early_stopping=stopper),
            run_fit(compute_plain_loss, epochs=50, tx=optax.sgd(30.0)),
        ]

    expected = run_fits()
    assert [x.status for x in expected] == ["completed", "early_stopped", "diverged"]
    enable_gpu_branches()
    for actual, reference in zip(run_fits(), expected, strict=True):
        assert (actual.status, actual.best_index) == (reference.status, reference.best_index)
        assert_close(
            (actual.params, actual.last_params), (reference.params, reference.last_params), 1e-4
        )
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, 1e-4),
            actual.history,
            reference.history,
        )


def test_fit_and_tune_lower_with_while_loop_only_over_epochs(monkeypatch):
    calls = {}

    def record_calls(module, name, static_count):
        original = getattr(module, name)

        def record_call(*args):
            function = functools.partial(original.__wrapped__, *args[:static_count])
            calls[name] = function, *jax.tree.map(jnp.copy, args[static_count:])
            return args

        def call(*args):
            return original(*record_call(*args))

        call.lower = lambda *args: original.lower(*record_call(*args))
        monkeypatch.setattr(module, name, call)

    record_calls(_host_loop, "_run_epoch", 2)
    for name in ("start_runs", "advance_runs", "score_runs"):
        record_calls(_compiled_sweep, name, 1)
    monkeypatch.setattr(_host_loop, "_has_fast_while_loop", lambda _: False)
    options = {"key": KEY, "epochs": 2, "batch_size": 16, "validation": (X, Y)}

    def loss_fn(params, batch, key):
        return compute_squared_error(params, *batch)

    def make_tx(strength):
        return jaxreg.proximal(ADAM, L1(strength))

    tx = make_tx(0.1)  # The recorded calls reference it only weakly.
    jaxreg.fit(loss_fn, LINEAR_PARAMS, tx, (X, Y), **options)
    jaxreg.tune(loss_fn, LINEAR_PARAMS, make_tx, (X, Y), strengths=[0.1, 1.0], **options)
    while_counts = {"_run_epoch": 0, "start_runs": 0, "advance_runs": 1, "score_runs": 0}
    for name, while_count in while_counts.items():
        function, *args = calls[name]
        assert str(jax.make_jaxpr(function)(*args)).count(" while[") == while_count
        for platform in ("cuda", "tpu"):
            program = export_program(platform, function, *args)
            assert "stablehlo.while" in program or name in ("start_runs", "score_runs")
