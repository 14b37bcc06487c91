"""Traces the user's functions before the first run of `tune`, and completes the sweep."""

from dataclasses import replace

import jax
import numpy as np

from jaxreg._core import PyTree
from jaxreg.training import BatchStream, DataSource, Variables, count_batches, get_batch_types
from jaxreg.transforms import OptimizerAdapter
from jaxreg.tuning._compiled_sweep import CompiledSweep
from jaxreg.tuning._loss_terms import find_training_only_leaves
from jaxreg.tuning._plans import Plan
from jaxreg.validation import Folds

# The rows on which a setting's effect on the loss is analyzed, if a batch has too few.
_MIN_SAMPLE_ROWS, _DEFAULT_SAMPLE_ROWS = 8, 32
# The number of validation batches from which the error of a scalar is estimated.
_MIN_GROUP_BATCHES = 32


def validate_sweep(
    sweep: CompiledSweep,
    plan: Plan,
    model: Variables,
    data: DataSource,
    held_out: Folds | DataSource,
) -> CompiledSweep:
    """Call the user's functions at the extreme settings, for which range checks can raise.

    Returns:
        `sweep` with the layout of the loss's outputs, the analysis of the optimizer chain, and
        the settings that evaluation must disable.
    """
    setting, off_values = plan.get_typical_setting(), plan.get_off_values()
    batch_types = get_batch_types(data, sweep.loop.batch_size)
    layout = sweep.infer_layout(setting, model, batch_types)
    sweep = replace(sweep, loop=replace(sweep.loop, layout=layout))
    extremes = [sweep.with_static_values(x).build_loop(x) for x in plan.get_extreme_settings()]
    for loop in extremes if sweep.with_setting else ():
        jax.eval_shape(loop.compute_outputs, model, batch_types, jax.random.key(0))
    if any(off_values.values()):
        # A non-zero off value comes from the user, so an invalid one is an error.
        leaves, treedef = jax.tree.flatten(setting)
        disabled = jax.tree.unflatten(
            treedef, [off_values.get(i) or x for i, x in enumerate(leaves)]
        )
        sweep.with_static_values(disabled).build_loop(disabled)
    first, chain = (x.optimizer.check_chain("tune", model.params).chain for x in extremes)
    chain = replace(chain, deadlines=first.deadlines + chain.deadlines)
    overrides = []
    if sweep.with_setting:
        examples = _sample_examples(data, sweep.loop.batch_size)
        indices = find_training_only_leaves(sweep, plan, model, examples)
        overrides = [(i, off_values[i]) for i in indices]
    loop = replace(sweep.loop, optimizer=OptimizerAdapter(None, chain))
    sweep = replace(sweep, loop=loop, evaluation_overrides=tuple(overrides))
    return replace(
        sweep, group_batch_size=_choose_group_size(sweep, setting, model, data, held_out)
    )


def _sample_examples(data: DataSource, batch_size: int | None) -> PyTree:
    """Return the first batch of a stream, or evenly spaced rows of a table."""
    if isinstance(data, BatchStream):
        return next(data.read_ahead()).arrays
    count = (
        batch_size if batch_size and batch_size >= _MIN_SAMPLE_ROWS else _DEFAULT_SAMPLE_ROWS
    )
    rows = np.linspace(0, data.num_rows - 1, min(data.num_rows, count), dtype=int)
    return jax.tree.map(lambda x: x[rows], data.arrays)


def _choose_group_size(
    sweep: CompiledSweep,
    setting: PyTree,
    model: Variables,
    data: DataSource,
    held_out: Folds | DataSource,
) -> int | None:
    """Return the value of `group_batch_size`."""
    loop, table = sweep.loop, data if isinstance(held_out, Folds) else held_out
    if isinstance(table, BatchStream) or not (
        sweep.is_search and loop.monitor in loop.layout.scalars
    ):
        return None
    if count_batches(table.num_rows, loop.batch_size) >= _MIN_GROUP_BATCHES:
        return None
    size = max(count_batches(table.num_rows, _MIN_GROUP_BATCHES), 2)
    try:
        evaluate = sweep.bind_loss(setting).compute_outputs
        jax.eval_shape(evaluate, model, get_batch_types(table, size), None)
    except (TypeError, ValueError):  # The user's function accepts only its own batch size.
        return None
    return size
