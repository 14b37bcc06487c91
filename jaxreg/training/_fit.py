"""`fit` and its result, `Run`: validates the arguments, drives a `HostLoop`, and saves."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jaxreg._core import (
    ColumnOrderChecker,
    PyTree,
    Status,
    WeakJit,
    check_count,
    create_progress_bar,
    get_cache,
)
from jaxreg.training._arguments import (
    build_device_loop,
    check_run_arguments,
    check_run_length,
    check_weights_apply,
    count_batches,
)
from jaxreg.training._batches import ExampleTable
from jaxreg.training._checkpointer import RunCheckpointer
from jaxreg.training._data import (
    Data,
    DataSource,
    SampleWeights,
    build_data_source,
    count_stream_batches,
    explain_divergence,
    get_batch_types,
)
from jaxreg.training._device_loop import DeviceLoop
from jaxreg.training._early_stopping import EarlyStopping
from jaxreg.training._host_loop import HostLoop
from jaxreg.training._identity import RunSetup, get_program_digests
from jaxreg.training._loss_outputs import OutputLayout
from jaxreg.training._master_weights import downcast_opt_state
from jaxreg.training._metric_mode import resolve_mode
from jaxreg.training._model import ModelStructure, call_init_function, is_init_function
from jaxreg.training._placement import Placement
from jaxreg.training._run_state import History, RunState, Variables
from jaxreg.transforms import OptimizerAdapter, check_optimizer, weaken_optimizer

_init_run = WeakJit(DeviceLoop.init_run, static_count=2)
_CHECKPOINT_HINT = "To train in several calls, pass checkpoint_dir."


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """The result of `fit`.

    Attributes:
        params: The best parameters under early stopping, and otherwise the last. Under SAM,
            lookahead and schedule-free optimizers, these are the evaluation parameters. For an
            NNX module, this is a new module in inference mode, which holds its own state.
        state: The model state that belongs to `params`.
        last_params: The training parameters after the last epoch that did not diverge.
        last_state: The model state that belongs to `last_params`.
        opt_state: The optimizer state that belongs to `last_params`.
        history: One value per epoch under "train_loss", "validation_loss", and likewise for
            each metric. Training values are means over the epoch's steps. With `eval_every`,
            there is one value per validation.
        status: "completed", "early_stopped" or "diverged"; or "unfinished", if a run with
            checkpoints ended before its optimizer reached its target. Each compares equal to
            its `Status`.
        best_index: The index in `history` that `params` belong to; −1 for the initial ones.
        steps: With `eval_every`, the step of each value in `history`. Otherwise None.

    Examples:
        >>> loss_fn = lambda w, batch, key: (batch[0] @ w - batch[1]) ** 2
        >>> data, key = (np.eye(2), np.array([1.0, 2.0])), jax.random.key(0)
        >>> run = jaxreg.fit(loss_fn, jnp.zeros(2), optax.sgd(0.5), data, key=key, epochs=2)
        >>> run.history["train_loss"].round(3).tolist(), run.best_index
        ([2.5, 0.625], 1)
    """

    params: PyTree
    state: PyTree
    last_params: PyTree
    last_state: PyTree
    opt_state: optax.OptState
    history: dict[str, np.ndarray]
    status: str
    best_index: int
    steps: np.ndarray | None = None

    @property
    def message(self) -> str:
        """A description of `status`, with a suggested fix where there is one."""
        return Status[self.status.upper()].message

    def _get_positions(self) -> tuple[str, np.ndarray]:
        """Return "epoch" or "step", and the number of them before each value in `history`."""
        if self.steps is None:
            return "epoch", np.arange(1, len(self.history["train_loss"]) + 1)
        return "step", self.steps

    def __repr__(self) -> str:
        unit, positions = self._get_positions()
        summary = f"{self.status} after {max(positions, default=0)} {unit}s"
        if self.best_index < 0:
            return f"Run({summary}; the parameters are the initial ones)"
        values = ", ".join(f"{k} {x[self.best_index]:.4g}" for k, x in self.history.items())
        return f"Run({summary}; parameters of {unit} {positions[self.best_index]}: {values})"


def fit(
    loss_fn: Callable[..., PyTree],
    params: PyTree,
    tx: optax.GradientTransformation,
    data: Data,
    *,
    key: jax.Array,
    epochs: int | None = None,
    steps: int | None = None,
    eval_every: int | None = None,
    batch_size: int | None = None,
    validation: Data | None = None,
    early_stopping: EarlyStopping | None = None,
    monitor: str = "loss",
    state: PyTree = None,
    has_aux: bool = False,
    sample_weight: SampleWeights = None,
    validation_weight: SampleWeights = None,
    shuffle: bool = True,
    progress: bool = False,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 1,
    allow_changes: bool = False,
    mesh: Mesh | None = None,
) -> Run:
    """Train `params` with the optimizer `tx`. The caller's arrays are not modified.

    Args:
        loss_fn: `loss_fn(params, batch, key)` returns a loss per example or per token, a
            `Weighted` loss, or the mean of the batch. `key` is None in evaluation. Put any
            penalty in `tx`, so that the validation loss excludes it.
        params: The initial parameters, an NNX module, or a function from a key to either.
            `loss_fn` receives a module in training or inference mode, with its random streams
            seeded from `key`. 16-bit parameters are trained through float32 copies.
        tx: An Optax transformation.
        data: A tuple or dict of arrays with one row per example; or a re-iterable of such
            batches; or a function from the epoch to an iterable of them.
        key: The random key for the shuffles and for the keys that `loss_fn` receives.
        epochs: The maximum number of passes over `data`, including those before a resume.
        steps: Instead of `epochs`, the maximum number of batches. The last epoch may be short.
        eval_every: With `steps`, the number of steps between validations. It replaces the epoch
            in `history`, `early_stopping` and `checkpoint_every`.
        batch_size: The number of rows per batch, if `data` is arrays. By default, all rows.
        validation: Data of the same form as `data`, which is evaluated after each epoch.
        early_stopping: An `EarlyStopping`, to stop by the validation score and keep the best
            parameters. It requires `validation`.
        monitor: The validation value for early stopping: "loss" or the name of a metric. A
            metric that is named like a score, such as "accuracy", is maximized.
        state: Model state that is not trained, such as batch statistics. With it,
            `loss_fn(params, state, batch, key)` returns `(losses, state)`.
        has_aux: Whether `loss_fn` also returns, last, a dict of metrics. Each has one of the
            forms of the loss, or is a `DatasetMetric`.
        sample_weight: One weight per row of `data`, or a function from a batch to its weights.
        validation_weight: The same for `validation`.
        shuffle: Whether arrays are shuffled in each epoch.
        progress: Whether to show a progress bar.
        checkpoint_dir: A directory to save the run in, and to resume it from.
        checkpoint_every: The number of epochs between checkpoints. The last epoch is saved too.
        allow_changes: Whether to resume even if the optimizer, loss, data, dtype or options
            differ from those of the saved run.
        mesh: Each batch is sharded over this mesh's "data" axis, or else over its first axis.

    Returns:
        A `Run`, with the trained `params`, the `history` and the `status`.

    Examples:
        >>> loss_fn = lambda w, batch, key: (batch[0] @ w - batch[1]) ** 2
        >>> data, key = (np.eye(2), np.array([1.0, 2.0])), jax.random.key(0)
        >>> run = fit(loss_fn, jnp.zeros(2), optax.sgd(0.5), data, key=key, epochs=30)
        >>> run.status, run.params.round(3).tolist()
        ('completed', [1.0, 2.0])
    """
    stopper, has_validation = early_stopping, validation is not None
    check_run_arguments("fit", loss_fn, key, stopper, validation, validation_weight)
    epoch_limit = check_run_length("fit", data, epochs, steps, eval_every)
    if stopper is not None and not has_validation:
        raise ValueError("early_stopping needs validation data: pass validation=.")
    check_optimizer("fit", tx)
    check_count("checkpoint_every", checkpoint_every)
    if stopper is not None and steps and isinstance(data, Iterator) and not eval_every:
        raise ValueError(
            "early_stopping acts between epochs, and an iterator is one epoch. Pass "
            "eval_every=, the number of steps between validations."
        )
    params = call_init_function(params, key) if is_init_function(params) else params
    columns = ColumnOrderChecker(params=params)
    train_data = build_data_source("data", data, sample_weight, epochs in (None, 1), columns)
    validation_data = None
    if has_validation:
        validation_data = build_data_source(
            "validation", validation, validation_weight, epochs == 1, columns
        )
    if stopper is not None:
        _, stopper = resolve_mode(monitor, None, stopper)
    structure, model = ModelStructure.split_model(params, state)
    loop = build_device_loop(
        loss_fn, structure, has_aux, batch_size, shuffle, eval_every, monitor
    )
    placement = Placement(mesh)
    with placement.activate_mesh(), contextlib.ExitStack() as stack:
        model = placement.put_tree(model)
        optimizer = OptimizerAdapter(weaken_optimizer(tx))
        if checkpoint_dir is None:  # A cached adapter reuses its traces and its chain check.
            optimizer = get_cache(tuple(optimizer.tx)).setdefault(optimizer, optimizer)
        optimizer = optimizer.check_chain("fit", model.params)
        step_count = steps or epoch_limit * _count_known_batches(train_data, batch_size)
        if checkpoint_dir is None and step_count:
            optimizer.check_length(step_count, _CHECKPOINT_HINT)
        batch_types = get_batch_types(train_data, batch_size)
        layout = _infer_layout(loop, model, batch_types, use_cache=checkpoint_dir is None)
        check_weights_apply(layout, sample_weight, validation_weight)
        loop = dataclasses.replace(
            loop,
            layout=layout,
            optimizer=optimizer,
            cache_key=(*loop.cache_key, *optimizer.tx),
            batch_sharding=placement.batch_sharding,
        )
        # Under jit, the optimizer's state would not inherit the parameters' sharding.
        init_run = _init_run if mesh is None and checkpoint_dir is None else DeviceLoop.init_run
        run = placement.put_tree(init_run(loop, has_validation, model, stopper, steps))
        history: History = {name: [] for name in run.means}

        checkpointer, limit = None, steps or epoch_limit
        if checkpoint_dir is not None:
            setup = RunSetup(loop, run, key, stopper, train_data, validation_data)
            checkpointer = RunCheckpointer(checkpoint_dir, setup, stack)
            run, history = checkpointer.restore(allow_changes, limit) or (run, history)
            digests = get_program_digests(checkpointer.identity)
            loop = dataclasses.replace(loop, cache_key=loop.cache_key + digests)

        train_source = placement.put_source(train_data)
        validation_source = placement.put_source(validation_data) if validation_data else None
        host_loop = HostLoop(
            loop, loop, None, placement, train_source, validation_source, key, stopper
        )
        bar = None
        if progress:
            bar = stack.enter_context(create_progress_bar(run.get_position(), limit, run.unit))
        while (epoch := int(run.epoch)) < epoch_limit and not run.is_done:
            if host_loop.is_exhausted:
                break
            end = epoch_limit
            if checkpointer:
                end = min(end, (epoch // checkpoint_every + 1) * checkpoint_every)
            run, means = host_loop.advance_run(run, epoch, end)
            for name, values in means.items():
                history[name] += values.tolist()
            if checkpointer and (int(run.epoch) == end or run.is_done or run.has_open_epoch):
                checkpointer.save(run, history)
            if bar is not None:
                bar.set_postfix({k: x[-1] for k, x in history.items() if x}, refresh=False)
                bar.update(run.get_position() - bar.n)
        if run.has_open_epoch:
            history = {name: [*x, float(run.means[name])] for name, x in history.items()}
            run = loop.close_epoch(run, stopper)
    if run.diverged:
        logging.getLogger("jaxreg").warning(
            "fit diverged: a loss or weight was NaN or inf %s, which was undone. %s",
            f"in the interval after step {run.get_position()}"
            if eval_every
            else f"in epoch {int(run.epoch) + 1}",
            explain_divergence(model.params, train_data, validation_data),
        )
    result = _export_run(loop, placement, run, history)
    if steps is not None and not run.is_done:
        message = f"data is an iterator that ended after {run.get_position()} of steps={steps}."
        raise _attach_result(ValueError(message), result)
    if result.status == Status.UNFINISHED:
        if checkpoint_dir is None:
            raise _attach_result(optimizer.make_length_error(None, _CHECKPOINT_HINT), result)
        error = optimizer.make_length_error(None, "")
        logging.getLogger("jaxreg").warning("fit is unfinished, and can be resumed: %s", error)
    return result


def _attach_result(error: ValueError, result: Run) -> ValueError:
    vars(error)["run"] = result
    error.add_note("The unfinished result is this error's .run.")
    return error


def _count_known_batches(data: DataSource, batch_size: int | None) -> int:
    """Return the number of batches per epoch, or 0 for a stream that has no length."""
    if isinstance(data, ExampleTable):
        return count_batches(data.num_rows, batch_size)
    return count_stream_batches(data.source)


def _infer_layout(
    loop: DeviceLoop, model: Variables, batch_types: PyTree, use_cache: bool
) -> OutputLayout:
    """Return `loop.infer_layout`, without tracing `loss_fn` again in a repeated call."""
    leaves, structure = jax.tree.flatten((model, batch_types))
    key = OutputLayout, loop, structure, *((x.shape, x.dtype) for x in leaves)
    cache = get_cache(loop.cache_key) if use_cache else {}
    if key not in cache:
        cache[key] = loop.infer_layout(model, batch_types)
    return cache[key]


def _export_run(loop: DeviceLoop, placement: Placement, run: RunState, history: History) -> Run:
    """Convert the final state `run` to the caller's tree structure, dtypes and mesh."""
    status = Status.COMPLETED if loop.optimizer.is_ready(run.opt_state) else Status.UNFINISHED
    if run.is_stopped:
        status = Status.DIVERGED if run.diverged else Status.EARLY_STOPPED
    dtypes = loop.structure.leaf_dtypes
    opt_state = downcast_opt_state(loop.optimizer, run.opt_state, run.model.params, dtypes)
    best, _ = loop.get_final_model(run)
    best, last, opt_state = placement.export_tree((best, run.model, opt_state))
    best, last, steps = (
        loop.structure.export_model(best),
        loop.structure.export_model(last),
        None,
    )
    if loop.eval_every and run.cursor is not None:
        steps = loop.eval_every * np.arange(1, len(history["train_loss"]) + 1)
        steps = np.minimum(steps, int(run.cursor.limit if run.diverged else run.cursor.step))
    return Run(
        params=best.params,
        state=best.state,
        last_params=last.params,
        last_state=last.state,
        opt_state=opt_state,
        history={name: np.array(history[name]) for name in sorted(history)},
        status=status.label,
        best_index=int(run.epoch) - 1 if run.stopping is None else int(run.stopping.best_index),
        steps=steps,
    )
