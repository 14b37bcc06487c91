"""*Static* settings, which the user's functions receive as Python numbers instead of tracers.

Each combination of their values has its own compiled programs.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import PyTree, WeakFunction
from jaxreg.training import Variables
from jaxreg.transforms import OptimizerAdapter
from jaxreg.tuning._compiled_sweep import CompiledSweep, StaticValues
from jaxreg.tuning._plans import Plan, SearchPlan, get_setting_names

# The diagnosis alternates between a few values, and a grid returns to each of its own.
_MAX_COMPILED_VALUES = 8
# JAX's tracer errors derive from TypeError and IndexError. NNX raises ValueError.
TRACING_ERRORS = TypeError, IndexError, ValueError


def find_static_indices(plan: Plan, static: str | Collection[str]) -> list[int]:
    """Return the leaf indices of the settings that are named in `static`, or static ranges."""
    setting, static = (
        plan.get_typical_setting(),
        [static] if isinstance(static, str) else static,
    )
    names, leaves = get_setting_names(setting), jax.tree.leaves(setting)
    if not isinstance(static, Collection):
        raise TypeError(f"static must list names of settings, from {names}, got {static!r}.")
    for name in static:
        if name not in names:
            raise ValueError(f"static names {name!r}, but the settings are {names}.")
        if shape := np.shape(leaves[names.index(name)]):
            raise ValueError(
                f"The static setting {name!r} must be a number, got shape {shape}."
            )
    ranges = plan.ranges if isinstance(plan, SearchPlan) else {}
    return [i for i, x in enumerate(names) if x in static or (i in ranges and ranges[i].static)]


class _Lifetime:
    """An object whose release frees the compiled programs of one `CompiledSweep`."""

    def __call__(self) -> None: ...


@dataclasses.dataclass
class SweepSpecializer:
    """Builds the sweep for each value of the static settings, and keeps the latest few."""

    model: Variables
    batch_types: PyTree
    _sweeps: dict[StaticValues, tuple[CompiledSweep, _Lifetime]] = dataclasses.field(
        default_factory=dict
    )

    def specialize_sweep(self, sweep: CompiledSweep, setting: PyTree) -> CompiledSweep:
        """Return `sweep` with the static values of the concrete `setting`."""
        if not sweep.static_values:
            return sweep
        sweep = sweep.with_static_values(setting)
        values = sweep.static_values
        if (entry := self._sweeps.pop(values, None)) is None:
            # A Python `if` on the setting can change the optimizer and the outputs.
            chain = (
                sweep.build_loop(setting).optimizer.check_chain("tune", self.model.params).chain
            )
            layout = sweep.infer_layout(setting, self.model, self.batch_types)
            if layout.names != sweep.loop.layout.names:
                raise ValueError(
                    f"loss_fn must return the same metrics for every setting, but has "
                    f"{sweep.loop.layout.names} for one and {layout.names} for another."
                )
            loop = dataclasses.replace(
                sweep.loop, optimizer=OptimizerAdapter(None, chain), layout=layout
            )
            cache_key = (*sweep.cache_key, WeakFunction(lifetime := _Lifetime()))
            entry = dataclasses.replace(sweep, loop=loop, cache_key=cache_key), lifetime
        self._sweeps[values] = entry
        if len(self._sweeps) > _MAX_COMPILED_VALUES:
            del self._sweeps[next(iter(self._sweeps))]
        return entry[0]


@contextlib.contextmanager
def explain_traced_settings(
    sweep: CompiledSweep, plan: Plan, model: Variables, batch_types: PyTree
) -> Iterator[None]:
    """If the block fails because a setting is traced, raise an error that names it."""
    try:
        yield
    except TRACING_ERRORS as error:
        setting = plan.get_typical_setting()
        leaves, static = jax.tree.leaves(setting), {i for i, _ in sweep.static_values}
        traced = [i for i, x in enumerate(leaves) if i not in static and not np.ndim(x)]

        def can_trace(indices: Collection[int]) -> bool:
            fixed = sweep.with_static_values(setting, {*static, *traced} - {*indices})
            try:
                jax.eval_shape(
                    functools.partial(_run_user_code, fixed), setting, model, batch_types
                )
            except TRACING_ERRORS:
                return False
            return True

        if can_trace(traced) or not can_trace([]):
            raise
        indices = [i for i in traced if not can_trace([i])] or traced
        names = [get_setting_names(setting)[i] for i in indices]
        remedy = f"Pass static={names} to tune"
        if isinstance(plan, SearchPlan) and plan.ranges.keys() >= set(indices):
            remedy = "Define its range as between(..., static=True)"
        raise TypeError(
            f"The setting {' and '.join(map(repr, names))} is traced, but loss_fn or make_tx "
            f"needs a Python number ({type(error).__name__}). {remedy}, which compiles once "
            "for each value."
        ) from error


def _run_user_code(
    sweep: CompiledSweep, setting: PyTree, model: Variables, examples: PyTree
) -> None:
    """Call the loss in both modes, and the optimizer."""
    loop, params = sweep.build_loop(setting), model.params
    for key in (jax.random.key(0), None):
        loop.compute_outputs(model, examples, key)
    loop.optimizer.step(params, loop.optimizer.init(params), params, jnp.zeros(()), lambda x: x)
