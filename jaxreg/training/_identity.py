"""Computes the *identity* of a run: the JSON by which a checkpoint recognizes the same call.

Options are stored by value, and arrays as fingerprints. The loss and the optimizer, the
*programs*, are stored as fingerprints of their traces, with all captured arrays. A trace also
depends on the libraries, and rounding on the machine, so the identity records both. All its
keys are a stored format.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.resources
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import ClosedJaxpr, PyTree, flatten_with_paths
from jaxreg.training._batches import ExampleTable
from jaxreg.training._data import DataSource, get_batch_types
from jaxreg.training._device_loop import DeviceLoop
from jaxreg.training._early_stopping import EarlyStopping
from jaxreg.training._fingerprints import fingerprint_data, fingerprint_jaxpr
from jaxreg.training._jaxpr_digest import hash_code, hash_text
from jaxreg.training._master_weights import downcast_params
from jaxreg.training._run_state import RunState, Variables

type Identity = dict[str, Any]
"""JSON with the keys options, fingerprints, batch_shapes, versions and machine."""
type BatchShapes = list[list[list[int]]]
"""The shape of each leaf of a training batch, and the same for a validation batch."""

PROGRAM_NAMES = ("optimizer", "loss", "loss_in_evaluation")
_TRACED_LIBRARIES = ("jax", "optax", "flax", "equinox", "dm-haiku")


@dataclasses.dataclass(frozen=True)
class RunSetup:
    """The validated arguments of `fit` or `tune` that determine the result.

    Attributes:
        build_loop: In a search, maps a hyperparameter setting to its loop.
        setting: In a search, a setting to trace `build_loop` on.
        search_options: In a search, further JSON values that must be equal on resume.
    """

    loop: DeviceLoop
    initial_state: RunState
    key: jax.Array
    stopper: EarlyStopping | None
    data: DataSource
    validation: DataSource | None
    build_loop: Callable[[PyTree], DeviceLoop] | None = None
    setting: PyTree = None
    search_options: dict[str, object] = dataclasses.field(default_factory=dict)

    @property
    def sources(self) -> dict[str, DataSource | None]:
        return {"data": self.data, "validation_data": self.validation}

    @functools.cached_property
    def initial_model(self) -> Variables:
        """The model in the caller's dtypes."""
        params, state = self.initial_state.model
        return Variables(downcast_params(params, self.loop.structure.leaf_dtypes), state)

    def get_options(self) -> dict[str, object]:
        """Return the JSON values that must be equal under all library versions."""
        loop, stopper, model = self.loop, self.stopper, self.initial_model
        patterns = {
            (x.path, x.updates, x.target, x.note) for x in loop.optimizer.chain.deadlines
        }
        opt_state = jax.eval_shape(loop.optimizer.init, model.params)
        return {
            "model_structure": _describe_structure(model),
            "optimizer_structure": _describe_structure(opt_state),
            "key": np.asarray(jax.random.key_data(self.key)).tolist(),
            "unit": self.initial_state.unit,
            "batch_size": loop.batch_size and int(loop.batch_size),
            "shuffle": bool(loop.shuffle),
            "metrics": [loop.monitor, *loop.layout.names],
            "dataset_metrics": [_get_function_name(x) for _, x in loop.layout.dataset_metrics],
            "eval_every": loop.eval_every,
            "early_stopping": stopper
            and [float(stopper.patience), float(stopper.min_delta), stopper.mode],
            "patterns": list(map(list, sorted(patterns))),
        } | self.search_options


def _get_function_name(function: object) -> str:
    if isinstance(function, functools.partial):
        keywords = {k: x for k, x in function.keywords.items() if np.isscalar(x)}
        return f"{_get_function_name(function.func)}{keywords}"
    return getattr(function, "__name__", type(function).__name__)


def _describe_structure(tree: PyTree) -> list[str]:
    arrays = (leaf for leaf in flatten_with_paths(tree) if hasattr(leaf.value, "dtype"))
    return [f"{leaf.path} {leaf.value.dtype}{list(leaf.shape)}" for leaf in arrays]


def compute_identity(setup: RunSetup, stored_shapes: BatchShapes | None = None) -> Identity:
    """Return the identity of `setup`.

    A trace depends on the batch shapes. To compare it with a checkpoint's, pass that
    checkpoint's `stored_shapes`, which are used if the loss function accepts them.
    """
    batches, jaxprs = _get_abstract_batches(setup, [[], []]), None
    fingerprints = {name: fingerprint_data(x) for name, x in setup.sources.items()}
    fingerprints["initial_parameters"] = fingerprint_data(setup.initial_model)
    if stored_shapes and stored_shapes != _list_shapes(batches):
        stored_batches = _get_abstract_batches(setup, stored_shapes)
        # JAX raises these types if a changed loss_fn does not accept the stored shapes. An
        # error that has another cause is raised again by the second trace.
        with contextlib.suppress(TypeError, ValueError):
            jaxprs, batches = _trace_programs(setup, stored_batches), stored_batches
    jaxprs = jaxprs or _trace_programs(setup, batches)
    fingerprints.update(zip(PROGRAM_NAMES, map(fingerprint_jaxpr, jaxprs), strict=True))
    # A dataset metric is not traced. Like a trace, its code is comparable under equal versions.
    for _, function in setup.loop.layout.dataset_metrics:
        if code := getattr(function, "__code__", None):
            evaluation = fingerprints["loss_in_evaluation"]
            evaluation["digest"] = hash_text(evaluation["digest"], hash_code(code))
            evaluation["structure"] = hash_text(evaluation["structure"], hash_code(code))
    return {
        "options": setup.get_options(),
        "fingerprints": fingerprints,
        "batch_shapes": _list_shapes(batches),
        "versions": _get_versions(),
        "machine": _identify_machine(),
    }


def get_program_digests(identity: Identity) -> tuple[str, ...]:
    """Return a compilation cache key, which changes with any global that a program reads."""
    return tuple(identity["fingerprints"][name]["digest"] for name in PROGRAM_NAMES)


def _list_shapes(batches: list[PyTree]) -> BatchShapes:
    return [[list(map(int, x.shape)) for x in jax.tree.leaves(batch)] for batch in batches]


def _get_abstract_batches(setup: RunSetup, stored_shapes: BatchShapes) -> list[PyTree]:
    """Return the types of a training and a validation batch, resized to any `stored_shapes`."""

    def get_abstract_batch(source: DataSource | None, stored: list[list[int]]) -> PyTree:
        if source is None:
            return None
        leaves, structure = jax.tree.flatten(get_batch_types(source, setup.loop.batch_size))
        shapes = [x.shape for x in leaves]
        if isinstance(source, ExampleTable) and stored:
            shapes = [(stored[0][0], *shape[1:]) for shape in shapes]
        elif list(map(len, stored)) == list(map(len, shapes)):
            shapes = stored
        types = map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in leaves))
        return jax.tree.unflatten(structure, types)

    return list(map(get_abstract_batch, setup.sources.values(), stored_shapes))


def _trace_programs(setup: RunSetup, batches: list[PyTree]) -> list[ClosedJaxpr]:
    """Trace the programs of `PROGRAM_NAMES` on `batches`, for training and for validation.

    The traced functions are new objects in each call, so JAX has no cached trace of them.
    """

    def build_loop(setting: PyTree) -> DeviceLoop:
        loop = setup.loop if setup.build_loop is None else setup.build_loop(setting)
        optimizer = dataclasses.replace(loop.optimizer)  # The copy has no cached trace either.
        return dataclasses.replace(loop, optimizer=optimizer, batch_sharding=None)

    def run_optimizer(
        setting: PyTree, params: PyTree, state: PyTree, grads: PyTree, loss: jax.Array
    ) -> PyTree:
        optimizer = build_loop(setting).optimizer
        return optimizer.init(params), optimizer.step(params, state, grads, loss, lambda x: x)

    def get_grads(setting: PyTree, model: Variables, batch: PyTree, key: jax.Array) -> PyTree:
        def sum_losses(params: PyTree) -> tuple[jax.Array, PyTree]:
            loop = build_loop(setting)
            outputs = loop.call_loss_fn(Variables(params, model.state), batch, key)
            return outputs[0].values["loss"].astype(float).sum(), outputs

        return jax.grad(sum_losses, has_aux=True)(model.params)

    def evaluate_loss(setting: PyTree, model: Variables, batch: PyTree) -> PyTree:
        if batch is None:
            return None
        return build_loop(setting).call_loss_fn(model, batch, None)[0]

    setting, (model, opt_state, *_) = setup.setting, setup.initial_state
    loss = jax.ShapeDtypeStruct((), jnp.result_type(float))
    return [
        jax.make_jaxpr(run_optimizer)(setting, model.params, opt_state, model.params, loss),
        jax.make_jaxpr(get_grads)(setting, model, batches[0], setup.key),
        jax.make_jaxpr(evaluate_loss)(setting, model, batches[1]),
    ]


@functools.cache
def _get_versions() -> dict[str, str]:
    """Return the versions of jaxreg and of the installed libraries that affect traces."""
    versions = {
        name: distribution.version
        for name in _TRACED_LIBRARIES
        for distribution in list(importlib.metadata.distributions(name=name))[:1]
    }
    # Two checkouts with one version number may trace differently, so the source is hashed.
    source = hashlib.sha256()
    for path in sorted(Path(str(importlib.resources.files("jaxreg"))).rglob("*.py")):
        source.update(path.read_bytes())
    return versions | {"jaxreg": source.hexdigest(), "python": sys.implementation.cache_tag}


def _identify_machine() -> str:
    """Hash what determines the rounding of the data and parameters that a script computes."""
    devices = [device.device_kind for device in jax.devices()]
    return hash_text(platform.node(), platform.machine(), devices, np.__version__)
