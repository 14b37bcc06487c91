"""Tests layout inference and `layout=`, against the layouts that each library defines."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxreg
from jaxreg import GroupLasso
from jaxreg.selection import Layout, parse_layout, select_leaves
from tests.helpers import assert_close, train
from tests.selection.layouts import infer_layout

KEY = jax.random.key(0)
IMAGE = (1, 8, 8, 5)
CONV, STACKED_CONV = Layout((2,), (3,)), Layout((3,), (4,), stacked=1)
STACKED_DENSE = Layout((1,), (2,), stacked=1)
QUERY, OUT = Layout((0,), (1, 2), (1,)), Layout((0, 1), (2,), (0,))


class SequentialNet(nn.Module):
    layers: object

    @nn.compact
    def __call__(self, x, _=None):
        for layer in self.layers():
            x = layer(x)
        return x, None


def init_sequential(layers, shape, length=None, name=None):
    """Return the parameter shapes of the sequence `layers()`, scanned if `length` is given."""

    def build_scanned_layers():
        scan = nn.scan(
            SequentialNet,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=length,
        )
        return [lambda x: scan(layers, name=name)(x, None)[0]]

    model = SequentialNet(build_scanned_layers if length else layers)
    return jax.eval_shape(model.init, KEY, jnp.ones(shape))["params"]


def init_layer(layer, *shape):
    return jax.eval_shape(layer.init, KEY, jnp.ones(shape))["params"]


def init_haiku(layer, *shape):
    return jax.eval_shape(hk.transform(lambda x: layer()(x)).init, KEY, jnp.ones(shape))


def infer_layouts(params, layout=None):
    return [infer_layout(leaf, layout) for leaf in select_leaves(params)]


def fill_ones(params):
    return jax.tree.map(lambda x: jnp.ones(x.shape), params)


def make_conv(window, **options):
    return nn.Conv(5, window, **{"use_bias": False} | options)


def make_batch_norm():
    return nn.BatchNorm(use_running_average=True)


UNAMBIGUOUS = {
    "conv": (lambda: init_sequential(lambda: [make_conv((4, 4))], IMAGE), CONV),
    "rectangular conv": (lambda: init_sequential(lambda: [make_conv((7, 1))], IMAGE), CONV),
    "1-D conv": (
        lambda: init_sequential(lambda: [make_conv((3,))], IMAGE[1:]),
        Layout((1,), (2,)),
    ),
    "3-D conv": (
        lambda: init_sequential(lambda: [make_conv((3, 3, 3))], (1, *IMAGE)),
        Layout((3,), (4,)),
    ),
    "custom name": (
        lambda: init_sequential(lambda: [make_conv((3, 3), name="stem")], IMAGE),
        CONV,
    ),
    "custom name, with a norm": (
        lambda: init_sequential(
            lambda: [make_conv((2, 4), name="stem"), make_batch_norm()], IMAGE
        ),
        CONV,
    ),
    "patches": (lambda: init_layer(nn.Conv(5, (16, 16)), 1, 16, 16, 3), CONV),
    "scanned conv": (
        lambda: init_sequential(lambda: [make_conv((3, 3))], IMAGE, 3),
        STACKED_CONV,
    ),
    "scanned, with a norm": (
        lambda: init_sequential(
            lambda: [make_conv((3, 3), name="mix"), nn.LayerNorm()], IMAGE, 3, "body"
        ),
        STACKED_CONV,
    ),
    "scanned dense": (
        lambda: init_sequential(lambda: [nn.Dense(4, use_bias=False, name="query")], (4,), 4),
        STACKED_DENSE,
    ),
    "scanned square": (
        lambda: init_sequential(lambda: [nn.Dense(4)], (4,), 4, "body"),
        STACKED_DENSE,
    ),
    "several outputs": (lambda: init_layer(nn.DenseGeneral((2, 5)), 3), Layout((0,), (1, 2))),
    "scanned, several outputs": (
        lambda: init_sequential(
            lambda: [nn.DenseGeneral((2, 2)), nn.LayerNorm(), jnp.diag], (2,), 3
        ),
        Layout((1,), (2, 3), stacked=1),
    ),
    "several inputs": (
        lambda: init_sequential(lambda: [nn.DenseGeneral(3, axis=(-2, -1))], (2, 2)),
        Layout((0, 1), (2,)),
    ),
    "nnx conv": (
        lambda: nnx.eval_shape(lambda: nnx.Conv(5, 3, (2,), use_bias=False, rngs=nnx.Rngs(0))),
        Layout((1,), (2,)),
    ),
    "haiku conv": (
        lambda: init_haiku(lambda: hk.Conv2D(3, (2, 4), with_bias=False), *IMAGE),
        CONV,
    ),
    "haiku channels first": (
        lambda: init_haiku(lambda: hk.Conv2D(8, 2, data_format="NCHW"), *IMAGE),
        CONV,
    ),
    "haiku transposed": (
        lambda: init_haiku(lambda: hk.Conv2DTranspose(5, 3), *IMAGE),
        Layout((3,), (2,)),
    ),
    "haiku stack": (
        lambda: init_haiku(
            lambda: hk.layer_stack(4)(lambda x: hk.Linear(4, False, name="up")(x)), 1, 4
        ),
        STACKED_DENSE,
    ),
    "equinox conv": (
        lambda: eqx.filter_eval_shape(eqx.nn.Conv, 2, 5, 3, 2, use_bias=False, key=KEY),
        Layout((1,), (0,)),
    ),
    "flat, with a bias": (
        lambda: {"fc.weight": np.ones((3, 5)), "fc.bias": np.ones(3)},
        Layout((1,), (0,)),
    ),
    "column bias": (
        lambda: {"w1": np.ones((3, 3)), "b1": np.ones((3, 1))},
        Layout((1,), (0,)),
    ),
}


@pytest.mark.parametrize(("build", "expected"), UNAMBIGUOUS.values(), ids=UNAMBIGUOUS)
def test_layout_inferred_from_tree(build, expected):
    assert infer_layouts(build()) == [expected]


@pytest.mark.parametrize("layout", [None, "in_out", "out_in"])
@pytest.mark.parametrize("use_bias", [True, False])
def test_attention_layout_with_head_count_equal_to_input_size(use_bias, layout):
    params = init_layer(nn.SelfAttention(4, qkv_features=8, use_bias=use_bias), 3, 4)
    assert infer_layouts(params, layout) == [QUERY, OUT, QUERY, QUERY]


def test_attention_layout_inside_partition():
    params = init_sequential(lambda: [nn.SelfAttention(2, use_bias=False)], (3, 4))
    params["SelfAttention_0"]["out"]["kernel"] = optax.MaskedNode()
    assert infer_layouts(params) == [QUERY] * 3


AMBIGUOUS = {
    "outputs or a stack": lambda: init_layer(nn.DenseGeneral((4, 1)), 4),
    "outputs or a window": lambda: init_layer(nn.DenseGeneral((1, 4, 1), use_bias=False), 4),
    "even window": lambda: init_layer(nn.DenseGeneral((4, 4, 2), use_bias=False), 4),
    "inputs or a window": lambda: init_layer(nn.DenseGeneral(1, axis=(-2, -1)), 2, 2),
    "three inputs": lambda: init_layer(nn.DenseGeneral(1, axis=(-3, -2, -1)), 2, 2, 2),
    "heads or a stack": lambda: {"query": {"kernel": np.ones((4, 4, 1))}},
    "all projections": lambda: {
        name: {"kernel": np.ones((4, 4, 4))} for name in ("query", "key", "value", "out")
    },
    "3-D or a stack": lambda: init_sequential(lambda: [make_conv((3, 3))], IMAGE, 3, "body"),
    "transposed": lambda: init_sequential(lambda: [nn.ConvTranspose(5, (3, 3))], IMAGE),
    "einsum": lambda: init_sequential(lambda: [nn.Einsum((4, 4), "bi,oi->bo")], (1, 4)),
    "nnx einsum": lambda: nnx.Einsum("bi,oi->bo", (3, 4), rngs=nnx.Rngs(0)),
    "square weight": lambda: {"weight": np.ones((2, 2)), "bias": np.ones(2)},
}


@pytest.mark.parametrize("build", AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_ambiguous_layout_error_suggests_valid_layout(build):
    params = build()
    leaf = select_leaves(params)[0]
    with pytest.raises(
        ValueError, match=rf"Cannot infer the input and output axes of '{leaf.path}'"
    ) as error:
        infer_layout(leaf)
    example = eval(str(error.value).rpartition("layout=")[2].partition(";")[0])
    assert infer_layout(leaf, example).inputs == example[leaf.path]["inputs"]


def test_ambiguity_accepted_if_result_is_unaffected():
    params = fill_ones(init_layer(nn.DenseGeneral(1, axis=(-2, -1)), 2, 2))
    assert_close(GroupLasso(1, group_weights=None)(params), 2)
    assert_close(jaxreg.Orthogonal(1.0)(params), 9)
    with pytest.raises(ValueError, match=r"Cannot infer.*axis= or group_ids="):
        GroupLasso(1, "inputs")(params)
    layout = {"kernel": {"inputs": (0, 1), "outputs": -1}}
    assert_close(GroupLasso(1, "inputs", group_weights=None, layout=layout)(params), 4)


def test_convolution_named_query():
    params = {"query": {"kernel": np.ones((1, 1, 3, 2))}}
    assert_close(GroupLasso(1, group_weights=None)(params), 2 * np.sqrt(3))


def test_order_does_not_override_known_layouts():
    params = {
        "Dense_0": {"kernel": np.ones((3, 3))},
        "table": {"embedding": np.ones((3, 3))},
        "torch": {"weight": np.ones((3, 3))},
        "w": np.ones((3, 3)),
    }
    assert [x.outputs for x in infer_layouts(params, "out_in")] == [(1,), (1,), (0,), (0,)]
    assert infer_layouts(UNAMBIGUOUS["scanned square"][0](), "in_out") == [STACKED_DENSE]
    assert infer_layouts(UNAMBIGUOUS["several outputs"][0](), "in_out") == [
        Layout((0,), (1, 2))
    ]
    with pytest.raises(ValueError, match="Cannot infer"):
        infer_layouts(AMBIGUOUS["heads or a stack"](), "in_out")


@pytest.mark.parametrize("layout", ["out_in", {"*": {"inputs": 1, "outputs": 0}}])
def test_layout_contradicted_by_bias_raises(layout):
    params = {"weight": np.ones((2, 3)), "bias": np.ones(3)}
    with pytest.raises(ValueError, match=r"'weight'.*its bias, of shape \(3,\), contradicts"):
        GroupLasso(1, layout=layout)(params)
    with pytest.raises(ValueError, match="contradicts"):
        jaxreg.sparsity_report(params, layout=layout)


def test_layout_dict_is_hashable_and_uses_first_match():
    entries = [("a", "in_out"), ("*", {"inputs": [-1], "outputs": 0})]
    layout = parse_layout(dict(entries))
    assert {layout} == {parse_layout(layout), parse_layout(dict(entries))}
    assert layout != parse_layout(dict(entries[::-1]))
    params = {"a": np.ones((2, 3)), "c": np.ones((2, 3))}
    assert [x.outputs for x in infer_layouts(params, layout)] == [(1,), (0,)]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("io", "layout must be"),
        ({"inputs": 0, "outputs": 1}, "has 0 for the glob 'inputs'"),
        ({"*": {"inputs": 0}}, "Give each glob"),
        ({"*": {"inputs": 0, "outputs": 1, "head": 1}}, "Give each glob"),
        ({"*": {"inputs": 0, "outputs": 1, "heads": None}}, "Give each glob"),
        ({"*": {"inputs": 0.5, "outputs": 1}}, "Give each glob"),
        ({"*": "in_out", "kernal": "in_out"}, "'kernal' in layout= matches no leaf"),
        ({"*": {"inputs": 0, "outputs": 3}}, "only axes that it has"),
        ({"*": {"inputs": 2, "outputs": -1}}, "each once"),
        ({"*": {"inputs": 0, "outputs": 2, "stacked": 1}}, "stacked ones leading"),
        ({"*": {"inputs": 0, "outputs": 2, "heads": 1}}, "heads among"),
    ],
)
def test_invalid_layout_raises(layout, message):
    with pytest.raises(ValueError, match=message):
        GroupLasso(1, layout=layout)({"kernel": np.ones((2, 3, 4))})


def compute_keep_mask(params, **options):
    """Return the mask of the weights that 2:4 sparsity keeps."""
    params = jax.tree.map(lambda x: jnp.arange(1.0, x.size + 1).reshape(x.shape), params)
    tx = jaxreg.sparsify(optax.sgd(0.0), 0.5, 2, structure="2:4", **options)
    return jax.tree.map(lambda x: np.asarray(x != 0), train(tx, params, 2))


@pytest.mark.parametrize(
    ("case", "axes"),
    [
        ("outputs or a stack", {"inputs": 0, "outputs": (1, 2)}),
        ("outputs or a window", {"inputs": 0, "outputs": (1, 2, 3)}),
        ("heads or a stack", {"stacked": 0, "inputs": 1, "outputs": 2}),
        ("einsum", {"inputs": 1, "outputs": 0}),
    ],
)
def test_n_of_m_follows_named_axes(case, axes):
    params = AMBIGUOUS[case]()
    with pytest.raises(ValueError, match="Cannot infer"):
        compute_keep_mask(params)
    kernel = jax.tree.leaves(compute_keep_mask(params, layout={"*kernel": axes}))[-1]
    assert (kernel.sum(axes["inputs"]) == 2).all()


def test_n_of_m_in_attention_spans_heads():
    kept = compute_keep_mask(
        init_layer(nn.SelfAttention(4, qkv_features=8), 3, 4), layout="in_out"
    )
    assert (kept["query"]["kernel"].sum(0) == 2).all()
    assert (kept["out"]["kernel"].reshape(2, 4, 4).sum(1) == 2).all()


@pytest.mark.parametrize(("name", "structure"), [("weight", "units"), ("kernel", "heads")])
def test_sparsify_error_suggests_only_supported_arguments(name, structure):
    tx = jaxreg.sparsify(optax.sgd(0.1), 0.5, 10, structure=structure)
    with pytest.raises(ValueError, match="layout=") as error:
        tx.init({name: jnp.ones((2, 2))})
    assert "axis=" not in str(error.value)
    assert "group_ids=" not in str(error.value)


def test_order_does_not_resolve_stack_versus_output_axes():
    params = {"kernel": jnp.ones((4, 4, 1)), "bias": jnp.ones((4, 1))}
    with pytest.raises(ValueError, match=r"'inputs': \(0,\), 'outputs': \(1, 2\)") as error:
        compute_keep_mask(params, layout="in_out")
    assert "in_out" not in str(error.value)


def test_order_selects_last_axis_of_dense_general():
    params = {"DenseGeneral_0": {"kernel": jnp.ones((6, 2, 4))}}
    assert infer_layouts(params, "in_out") == [Layout((0, 1), (2,))]


def test_explicit_entry_overrides_embedding_name():
    params = {"embed.weight": jnp.ones((4, 6))}
    assert infer_layouts(params, {"*": "out_in"}) == [Layout((0,), (1,))]
    assert infer_layouts(params, {"embed.*": "out_in"}) == [Layout((1,), (0,))]
