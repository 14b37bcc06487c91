"""Finds the settings that change the definition of the loss, as opposed to the model.

If such a setting applied in evaluation, each trial would be scored by a different loss. The
derivative of the loss with respect to the setting identifies four kinds. For all four, that
derivative depends on the parameters.

- A penalty strength: the derivative does not depend on the examples.
- The weight of an auxiliary term, such as a z-loss: the loss is linear in the setting, and the
  term reads nothing from the batch that the rest of the loss does not read in the same way.
- Label smoothing: the loss is linear in the setting, and at 1 it is independent of the labels.
- Any other setting in which the loss is linear, such as a class weight, or on which the
  weights of a weighted mean depend. At 0 the loss would ignore some examples, so `tune` cannot
  choose by the loss unless it is given an off value.

The loss is nonlinear in a setting of the model, such as a temperature.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import ClosedJaxpr, PyTree, is_float, jaxpr_as_fun
from jaxreg.graph import Graph
from jaxreg.training import Variables, describe_exactly, hash_jaxpr
from jaxreg.tuning._auxiliary_terms import is_auxiliary_weight
from jaxreg.tuning._compiled_sweep import CompiledSweep
from jaxreg.tuning._plans import Plan, get_setting_names
from jaxreg.tuning._static_settings import TRACING_ERRORS

type _LossFunction = Callable[[jax.Array, PyTree, PyTree], jax.Array]
"""Maps one leaf of the setting, the parameters and the examples to a loss per example."""


def find_training_only_leaves(
    sweep: CompiledSweep, plan: Plan, model: Variables, examples: PyTree
) -> list[int]:
    """Return the leaf indices of the settings to disable in evaluation."""
    setting, static = plan.get_typical_setting(), {i for i, _ in sweep.static_values}
    (leaves, treedef), names = jax.tree.flatten(setting), get_setting_names(setting)

    def trace_losses(sweep: CompiledSweep) -> ClosedJaxpr:
        def evaluate_losses(setting: PyTree, model: Variables, examples: PyTree) -> PyTree:
            outputs, _ = sweep.bind_loss(setting).call_loss_fn(model, examples, None)
            return outputs.values["loss"], outputs.counts.get("loss")

        return jax.make_jaxpr(evaluate_losses)(setting, model, examples)

    def reject_setting(index: int, effect: str, remedy: str = "") -> None:
        if sweep.loop.monitor == "loss":
            raise ValueError(
                f"The setting {names[index]!r} {effect} in evaluation too, so the validation "
                "losses are not comparable. Apply it only if key is not None, or choose by a "
                f"metric with monitor=.{remedy}"
            )

    def is_static_value_used(index: int, off_value: float) -> bool:
        """Compare two values that are not off, since 0 may select other but equivalent code."""
        weakest, strongest = (jax.tree.leaves(x)[index] for x in plan.get_extreme_settings())
        middle, digests = (
            (strongest + (off_value if weakest == strongest else weakest)) / 2,
            set(),
        )
        for value in (middle, strongest):
            values = [value if i == index else x for i, x in enumerate(leaves)]
            trace = trace_losses(sweep.with_static_values(jax.tree.unflatten(treedef, values)))
            digests.add(hash_jaxpr(trace, describe_exactly))
        return len(digests) > 1

    typical_trace, indices = trace_losses(sweep), []
    for i, off_value in plan.get_off_values().items():
        trace = typical_trace
        if not is_float(leaves[i]):
            continue
        if i in static:
            try:
                trace = trace_losses(sweep.with_static_values(setting, static - {i}))
            except TRACING_ERRORS:
                if is_static_value_used(i, off_value):
                    remedy = " If it is part of the model, give its range off=None."
                    reject_setting(i, "is static and changes the loss", remedy)
                continue
        if not any(x is trace.jaxpr.invars[i] for eqn in trace.jaxpr.eqns for x in eqn.invars):
            continue

        if len(trace.out_avals) > 1:
            graph = Graph(trace)
            if graph.outputs[1] in graph.find_dependents([i]):
                if off_value:
                    indices.append(i)
                else:
                    reject_setting(i, "changes the weights of the loss")
                continue

        def loss_fn(
            value: jax.Array,
            params: PyTree,
            batch: PyTree,
            i: int = i,
            trace: ClosedJaxpr = trace,
        ) -> jax.Array:
            values = [value if j == i else x for j, x in enumerate(leaves)]
            arrays = jax.tree.leaves((model._replace(params=params), batch))
            return jaxpr_as_fun(trace)(*values, *arrays)[0].astype(float)

        arguments = jnp.asarray(leaves[i]), model.params, examples
        is_nonlinear, uses_params, uses_examples = _analyze_derivative(loss_fn, arguments)
        if not uses_params or (uses_examples and is_nonlinear):
            continue
        if (
            not uses_examples
            or off_value
            or is_auxiliary_weight(loss_fn, *arguments)
            or _is_label_smoothing(loss_fn, *arguments)
        ):
            indices.append(i)
        else:
            reject_setting(i, "scales a term of the loss")
    return indices


def _analyze_derivative(loss_fn: _LossFunction, arguments: tuple[PyTree, ...]) -> list[bool]:
    """Return whether d(loss)/d(setting) depends on the setting, parameters and examples.

    All are False if JAX can differentiate `loss_fn` in neither mode.
    """

    def differentiate_forward(value: jax.Array, *args: PyTree) -> jax.Array:
        return jax.jvp(lambda x: loss_fn(x, *args), (value,), (jnp.ones_like(arguments[0]),))[1]

    # Raise any error of `loss_fn` itself here, so that only missing rules are caught below.
    jax.eval_shape(loss_fn, *arguments)
    # A custom_vjp has no forward-mode derivative, and a while_loop no reverse-mode one.
    for derivative in (differentiate_forward, jax.grad(lambda *args: loss_fn(*args).sum())):
        # out_axes=None is valid only if the output does not depend on the mapped argument.
        depends = [not _can_vmap(derivative, arguments, i, out_axis=None) for i in range(3)]
        if all(_can_vmap(derivative, arguments, i, out_axis=0) for i in range(3) if depends[i]):
            return depends
    return [False] * 3


def _can_vmap(
    function: _LossFunction, arguments: tuple[PyTree, ...], index: int, out_axis: int | None
) -> bool:
    """Return whether JAX can trace `function` under `vmap` over `arguments[index]`."""
    batched = list(arguments)
    batched[index] = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((2, *jnp.shape(x)), jnp.result_type(x)), batched[index]
    )
    mapped = jax.vmap(function, tuple(0 if i == index else None for i in range(3)), out_axis)
    try:
        jax.eval_shape(mapped, *batched)
    # JAX raises TypeError for the JVP of a custom_vjp, ValueError for a batched output, a
    # transposed while_loop or a callback, and NotImplementedError for any other missing rule.
    except (TypeError, ValueError, NotImplementedError):
        return False
    return True


def _is_label_smoothing(
    loss_fn: _LossFunction, value: jax.Array, params: PyTree, examples: PyTree
) -> bool:
    """Return whether reversing a leaf of `examples` changes the loss at 0 but not at 1."""
    rng, jitted_loss = np.random.default_rng(0), jax.jit(loss_fn)
    # With all-zero weights every class is equally likely, and the labels have no effect.
    params = jax.tree.map(
        lambda w: w + (0.05 * rng.normal(size=w.shape)).astype(w.dtype) if is_float(w) else w,
        params,
    )
    leaves, treedef = jax.tree.flatten(examples)

    def measure_change(smoothing: float, index: int) -> float:
        flipped = [jnp.flip(x, 0) if i == index else x for i, x in enumerate(leaves)]
        batches = examples, jax.tree.unflatten(treedef, flipped)
        losses = (jitted_loss(jnp.full_like(value, smoothing), params, x) for x in batches)
        return float(abs(np.subtract(*losses)).max())

    return any(measure_change(1, i) < 0.05 * measure_change(0, i) for i in range(len(leaves)))
