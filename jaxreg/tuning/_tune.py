"""`tune`: validates the arguments, runs the trials, diagnoses the result and refits."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, Literal

import jax
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxreg._core import ColumnOrderChecker, PyTree, check_count, find_frames
from jaxreg.training import (
    Data,
    DataSource,
    EarlyStopping,
    ExampleTable,
    ModelStructure,
    Placement,
    SampleWeights,
    Variables,
    build_data_source,
    build_device_loop,
    call_init_function,
    check_run_arguments,
    check_run_length,
    check_weights_apply,
    concatenate_tables,
    get_batch_types,
    is_init_function,
    is_stream,
    resolve_mode,
    restructure_like,
)
from jaxreg.tuning._ablation import run_study
from jaxreg.tuning._compiled_sweep import CompiledSweep, OptimizerFactory, build_sweep
from jaxreg.tuning._plans import SearchPlan, make_plan
from jaxreg.tuning._result import Tuning, attach_result
from jaxreg.tuning._scheduler import FOLD_LENGTH_HINT, TrialScheduler
from jaxreg.tuning._splits import DataSplits, run_splitter
from jaxreg.tuning._static_settings import explain_traced_settings, find_static_indices
from jaxreg.tuning._study import Study
from jaxreg.tuning._sweep_validation import validate_sweep
from jaxreg.validation import Folds, is_splitter


def tune(
    loss_fn: Callable[..., PyTree],
    params: PyTree,
    make_tx: OptimizerFactory,
    data: Data,
    *,
    strengths: PyTree,
    key: jax.Array,
    epochs: int | None = None,
    steps: int | None = None,
    eval_every: int | None = None,
    trials: int | None = None,
    batch_size: int | None = None,
    validation: Data | None = None,
    folds: Any = None,
    stratify: ArrayLike | None = None,
    early_stopping: EarlyStopping | None = None,
    monitor: str = "loss",
    mode: Literal["min", "max"] | None = None,
    state: PyTree = None,
    has_aux: bool = False,
    sample_weight: SampleWeights = None,
    validation_weight: SampleWeights = None,
    shuffle: bool = True,
    with_setting: bool = False,
    static: str | Collection[str] = (),
    refit: bool | Literal["all"] = True,
    diagnose: bool = True,
    progress: bool = False,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    parallel: int = 1,
    mesh: Mesh | None = None,
) -> Tuning:
    """Search ranges of settings, or evaluate a list of them, and select the best.

    Each run is equivalent to a call of `fit`, and all runs use one compilation unless a
    setting is static. For your own training loop, use `tune_function`.

    Args:
        loss_fn: The loss function, as for `fit`.
        params: The initial parameters or NNX module of every run. Or a function from a key to
            either, which gives each run its own.
        make_tx: Maps a strength to an Optax transformation. It receives a traced value.
        data: The training arrays, or a stream of batches that can be read once for each run, as
            for `fit`. A stream needs `validation`.
        strengths: A range from `between`, or a pytree of ranges and fixed numbers. Or a list
            of numbers, or a pytree of such lists, as `grid` returns.
        key: Seeds the search, the folds, the shuffling and the keys passed to `loss_fn`.
        epochs: The maximum number of passes over the training rows in each run.
        steps: Instead of `epochs`, the maximum number of batches in each run. Every fold and
            the refit then follow a schedule to the same step.
        eval_every: With `steps`, the number of steps between the validations of early stopping.
        trials: For ranges, the number of settings to evaluate. Each is chosen from the scores
            of the earlier ones.
        batch_size: The number of rows in a batch. The default is all rows.
        validation: Held-out arrays or batches to score on, instead of folds.
        folds: A number of folds (5 without `validation`), a fold label for each row,
            `(train, validation)` index pairs, or a scikit-learn splitter. A splitter receives
            the first two items of `data` as X and y, or `stratify` as y.
        stratify: A class label for each row. Each class is spread evenly over the folds.
        early_stopping: An `EarlyStopping`, applied to each run separately.
        monitor: The value to stop and select by: "loss" or the name of a metric.
        mode: Whether to minimize (`"min"`) or maximize (`"max"`) `monitor`. The default is the
            mode of `early_stopping`, or else `"max"` for a name such as "accuracy" and `"min"`
            for any other.
        state: The model state, such as batch statistics, as for `fit`.
        has_aux: Whether `loss_fn` also returns, last, a dict of metrics, as for `fit`.
        sample_weight: One weight per row of `data`, as for `fit`.
        validation_weight: One weight per row of `validation`.
        shuffle: Whether to shuffle the rows in each epoch.
        with_setting: Whether to pass the strength to `loss_fn` too, as its last argument, for
            example to tune a dropout rate. `make_tx` may then be a fixed transformation.
        static: The names of further settings to pass as Python numbers, as a range from
            `between(..., static=True)` is. Use it for lists and fixed numbers.
        refit: Whether to return the model for the best strength. With folds, it is trained on
            all rows, for the mean number of epochs or steps that its folds chose. With
            `validation`, it is the model of the best run, and `"all"` trains a new one on the
            rows of both sets.
        diagnose: Whether to measure the gain of each regularizer after a search. That takes
            one more run per range, and three to eight runs each of the best setting and of no
            regularization, all with new keys.
        progress: Whether to show a progress bar.
        checkpoint_dir: A directory in which to save the finished runs. The same call resumes
            from it, and may request more `trials`.
        parallel: The number of concurrent runs on each device, under `vmap`.
        mesh: A mesh whose devices each execute their own runs.

    Returns:
        A `Tuning`, with the scores of each setting, the `best_strength` and its `params`. The
        result of a search also has a `diagnosis`.

    Examples:
        The training target is 2 and the held-out target is 1, so shrinking by half is best:

        >>> loss_fn = lambda w, batch, key: (batch[0] @ w - batch[1]) ** 2
        >>> make_tx = lambda s: jaxreg.proximal(optax.sgd(0.1), jaxreg.L2(s))
        >>> x, y = np.ones((4, 1)), np.ones(4)
        >>> result = tune(loss_fn, jnp.zeros(1), make_tx, (x, 2 * y), validation=(x, y),
        ...               strengths=[0.0, 2.0, 8.0], key=jax.random.key(0), epochs=30)
        >>> result.best_strength, round(float(result.params[0]), 3)
        (2.0, 1.0)
    """
    check_run_arguments("tune", loss_fn, key, early_stopping, validation, validation_weight)
    epoch_limit = check_run_length("tune", data, epochs, steps, eval_every)
    check_count("parallel", parallel)
    if refit not in (True, False, "all"):
        raise ValueError(f"refit must be True, False or 'all', got {refit!r}.")
    if validation is not None and (folds is not None or stratify is not None):
        raise ValueError("Pass either validation= or folds=, not both.")
    mode, stopper = resolve_mode(monitor, mode, early_stopping)
    plan = make_plan("strengths", strengths, trials, key)
    init_fn = params if is_init_function(params) else None
    params = params if init_fn is None else call_init_function(init_fn, key)
    columns = ColumnOrderChecker(params=params, strengths=strengths)
    source = _build_source("data", data, sample_weight, columns)
    held_out: Folds | DataSource
    joined = None
    if validation is not None:
        held_out = _build_source("validation", validation, validation_weight, columns)
        if refit == "all":
            if is_stream(data) or is_stream(validation):
                raise ValueError("refit='all' joins arrays, not streams. Pass refit=True.")
            joined = concatenate_tables(data, sample_weight, validation, validation_weight)
    elif isinstance(source, ExampleTable):
        frames = find_frames(data=data, sample_weight=sample_weight)
        if is_splitter(folds):
            folds = run_splitter(folds, data, source.num_rows, stratify)
        held_out = Folds(5 if folds is None else folds, source.num_rows, key, stratify, frames)
    else:
        raise ValueError(
            "data is a stream, which cannot be split into folds. Pass validation=."
        )
    structure, model = ModelStructure.split_model(params, state)

    def init_model(run_index: int, fold_index: int) -> Variables:
        assert init_fn is not None
        params = call_init_function(init_fn, key, run_index, fold_index)
        return restructure_like(ModelStructure.split_model(params, state)[1], model)

    loop = build_device_loop(
        loss_fn, structure, has_aux, batch_size, shuffle, eval_every, monitor
    )
    placement, is_search = Placement(mesh), isinstance(plan, SearchPlan)
    sweep = build_sweep(loop, make_tx, with_setting, placement.mesh, is_search)
    sweep = sweep.with_static_values(
        plan.get_typical_setting(), find_static_indices(plan, static)
    )
    width = (mesh.size if mesh else 1) * min(parallel, plan.trial_count)

    with contextlib.ExitStack() as stack:
        batch_types = get_batch_types(source, batch_size)
        stack.enter_context(explain_traced_settings(sweep, plan, model, batch_types))
        sweep = validate_sweep(sweep, plan, model, source, held_out)
        check_weights_apply(sweep.loop.layout, sample_weight, validation_weight)
        if mesh is not None or parallel > 1:
            _check_concurrent_runs(sweep, is_stream(data) or is_stream(validation))
        stack.enter_context(placement.activate_mesh())
        splits = DataSplits(source, held_out, placement, sweep)
        if steps or isinstance(source, ExampleTable):
            length = steps or epoch_limit * int(splits.count_training_batches(batch_size).min())
            sweep.loop.optimizer.check_length(length, FOLD_LENGTH_HINT)
        models = placement.put_tree(model), None if init_fn is None else init_model
        sign = 1 if mode == "min" else -1
        scheduler = TrialScheduler(
            sweep,
            plan,
            placement,
            splits,
            *models,
            key,
            stopper,
            epoch_limit,
            steps,
            sign,
            width,
        )
        study = Study(scheduler, plan)
        study.open(checkpoint_dir, progress, stack)
        result = run_study(study, diagnose)
        if not refit:
            return result
        best = study.best_model
        if best is None or joined is not None:
            row = result.best_index
            setting = jax.tree.map(lambda x: x[row : row + 1], result.strengths)
            best = scheduler.refit_setting(setting, study.outcomes[row].epochs, joined)
    if best is None:
        message = f"The refit diverged at {result.best_strength}. Lower the learning rate."
        raise attach_result(RuntimeError(message), result)
    best = structure.export_model(placement.export_tree(best))
    return replace(result, params=best.params, state=best.state)


def _build_source(
    name: str, data: Data, weights: SampleWeights, columns: ColumnOrderChecker
) -> DataSource:
    if isinstance(data, Iterator):
        raise ValueError(
            f"{name} is a one-shot iterator, but each run reads it from the start. Pass a "
            "list, a re-iterable, or a function from the epoch to a new iterator."
        )
    return build_data_source(name, data, weights, False, columns)


def _check_concurrent_runs(sweep: CompiledSweep, has_stream: bool) -> None:
    """Raise if the runs cannot share the compiled calls of `parallel=` or `mesh=`."""
    causes = {
        "a stream": has_stream,
        "a static setting": sweep.static_values,
        "a DatasetMetric": sweep.loop.layout.dataset_metrics,
    }
    for cause, applies in causes.items():
        if applies:
            raise ValueError(
                f"With {cause}, each run needs its own compiled calls, so omit parallel= and "
                "mesh=. To shard each run over a mesh, call fit in tune_function."
            )
