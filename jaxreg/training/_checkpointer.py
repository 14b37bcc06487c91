"""Saves one run of `fit` in its `checkpoint_dir`, and restores it.

A restored `RunState` is adapted to what `allow_changes=True` permits. `changes`, the result of
`check_identity`, lists the options and fingerprints that differ from the checkpoint's.
"""

import contextlib
import logging
import os

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import flatten_with_paths, join_truncated, replace_leaves
from jaxreg._storage import (
    StoragePath,
    TrainingCheckpoint,
    make_training_format,
    open_checkpoint_directory,
    read_training_checkpoint,
    save_training_checkpoint,
)
from jaxreg.training._early_stopping import EarlyStoppingState, copy_tree
from jaxreg.training._identity import Identity, RunSetup, compute_identity
from jaxreg.training._identity_comparison import check_identity, read_options
from jaxreg.training._master_weights import get_arrays_by_path, restore_master_weights
from jaxreg.training._run_state import History, RunState
from jaxreg.transforms import OptimizerAdapter, is_hyperparameter_path

type StoredArrays = dict[str, jax.Array]
"""The arrays of a checkpoint, by their key path in the `RunState`."""

_SCORE_CHANGES = {"metrics", "dataset_metrics", "validation_data", "loss_in_evaluation", "loss"}
_OPTIMIZER_CHANGES = {"optimizer", "optimizer_structure", "patterns"}
_BATCH_CHANGES = {"batch_size", "data", "key", "metrics", "shuffle"}


class RunCheckpointer:
    """Holds the directory `path` open until `stack` exits. Call `restore`, and then `save`.

    Attributes:
        identity: The identity of `setup`, which `restore` computes and `save` stores.
    """

    def __init__(
        self, path: str | os.PathLike[str], setup: RunSetup, stack: contextlib.ExitStack
    ) -> None:
        directory_format = make_training_format(setup.initial_state.unit)
        self._directory = stack.enter_context(open_checkpoint_directory(path, directory_format))
        self._setup, self._saved_position = setup, -1
        self.identity: Identity = {}

    def restore(self, allow_changes: bool, limit: int) -> tuple[RunState, History] | None:
        """Return the state and history of the latest intact checkpoint, if there is one.

        Raise if the checkpoint is past `limit`, which is the value of `epochs` or `steps`.
        """
        setup, directory = self._setup, self._directory

        def restore_checkpoint(path: StoragePath) -> tuple[RunState, History]:
            checkpoint = read_training_checkpoint(path, directory.marker)
            _check_resumable(checkpoint, setup)
            stored = checkpoint.identity
            self.identity, changes = check_identity(
                stored, setup, directory.path, allow_changes
            )
            run, history = _resume_run(setup, checkpoint, changes)
            self._saved_position = position = run.get_position()
            if position > limit:
                raise ValueError(
                    f"{directory.path} is at {run.unit} {position}, past {run.unit}s={limit}."
                )
            return run, history

        if not (restored := directory.restore_latest(restore_checkpoint)):
            self.identity = compute_identity(setup)
        directory.start_writing()
        return restored

    def save(self, run: RunState, history: History) -> None:
        # Closing an open epoch that was saved takes no step, so there is nothing new to save.
        if (position := run.get_position()) > self._saved_position or run.diverged:
            self._saved_position = position
            arrays = get_arrays_by_path(run)
            save_training_checkpoint(self._directory, position, arrays, history, self.identity)


def _check_resumable(checkpoint: TrainingCheckpoint, setup: RunSetup) -> None:
    """Raise for the changes that `allow_changes` cannot permit."""
    initial, options = setup.initial_state, read_options(checkpoint.identity)
    if (unit := options["unit"]) != initial.unit:
        raise ValueError(
            f"{checkpoint.path.parent} contains a run that is counted in {unit}s. No file was "
            f"changed. Pass {unit}s= instead of {initial.unit}s=, or use a new checkpoint_dir."
        )
    if (interval := options.get("eval_every")) != setup.loop.eval_every:
        raise ValueError(
            f"{checkpoint.path.parent} contains a run with eval_every={interval}. No file was "
            "changed. Pass that value, or use a new checkpoint_dir."
        )
    stored = {(path, tuple(shape)) for path, (_, shape) in checkpoint.array_index.items()}
    current = {(path, x.shape) for path, x in get_arrays_by_path(initial).items()}
    if mismatches := [x for x in stored ^ current if x[0].startswith("model/")]:
        path, shape = min(mismatches)
        raise ValueError(
            f"{checkpoint.path.parent} contains a different run; it differs in: model "
            f"structure. Only one of them has {path.removeprefix('model/')!r} of shape "
            f"{shape}. No file was changed. Use a new checkpoint_dir."
        )


def _resume_run(
    setup: RunSetup, checkpoint: TrainingCheckpoint, changes: list[str]
) -> tuple[RunState, History]:
    """Return the restored state, sharded like the initial one, and the history."""
    initial, optimizer = setup.initial_state, setup.loop.optimizer
    like, leaf_dtypes = get_arrays_by_path(initial), setup.loop.structure.leaf_dtypes
    if checkpoint.version < 3 and leaf_dtypes:
        # Formats 1 and 2 keep the float32 copy of a 16-bit weight in the optimizer's state.
        opt_state = optimizer.init(setup.initial_model.params)
        like = get_arrays_by_path(initial._replace(opt_state=opt_state)) | like
    arrays = checkpoint.load_arrays(like)
    run, history = _replace_arrays(initial, arrays), checkpoint.history
    if checkpoint.version < 3:
        params = restore_master_weights(run.model.params, leaf_dtypes, arrays)
        run = run._replace(model=run.model._replace(params=params))
    if run.cursor is not None and initial.cursor is not None:
        cursor = run.cursor._replace(limit=initial.cursor.limit)
        is_stale = _BATCH_CHANGES.intersection(changes)
        run = run._replace(cursor=cursor.rewind_data() if is_stale else cursor)
    if changes:
        run = _migrate_opt_state(optimizer, run, arrays)
        is_final = optimizer.calls_until_ready and optimizer.is_ready(run.opt_state)
        if is_final and "patterns" in changes:
            raise ValueError(
                "The checkpoint is past the step at which tx fixes its sparsity pattern, so tx "
                "cannot reach its target. Give it more steps, or start a new run from these "
                "weights."
            )
        run = run._replace(diverged=initial.diverged)  # The change may prevent the divergence.
        epochs = int(run.epoch)
        history = {name: history.get(name, [np.nan] * epochs)[:epochs] for name in run.means}
    if run.stopping is not None and (changes or checkpoint.version == 1):
        run = run._replace(stopping=_migrate_early_stopping(setup, checkpoint, run, changes))
    return jax.device_put(run, jax.tree.map(lambda x: x.sharding, initial)), history


def _replace_arrays(run: RunState, arrays: StoredArrays) -> RunState:
    leaves = flatten_with_paths(run)
    return replace_leaves(run, {x.index: arrays[x.path] for x in leaves if x.path in arrays})


def _migrate_opt_state(
    optimizer: OptimizerAdapter, run: RunState, arrays: StoredArrays
) -> RunState:
    """Initialize `optimizer` on the restored weights, and load the stored state that applies.

    Stored hyperparameters do not apply, nor does the step count of a newly added wrapper.
    """
    run = run._replace(opt_state=copy_tree(optimizer.init(run.model.params)))
    initial = {k: x for k, x in get_arrays_by_path(run).items() if k.startswith("opt_state")}
    if missing := {path: x for path, x in initial.items() if path not in arrays}:
        logging.getLogger("jaxreg").warning(
            "The checkpoint has no optimizer state for %s, which is reinitialized.",
            join_truncated(list(map(repr, missing)), ", ", 5),
        )
    # The previous wrapper may have stored its own count under the same path.
    counter_ids = set(map(id, optimizer.find_counters(run.opt_state, list(missing.values()))))
    skipped = {
        k for k, x in initial.items() if is_hyperparameter_path(k) or id(x) in counter_ids
    }
    return _replace_arrays(
        run, {k: arrays[k] for k in initial.keys() & arrays.keys() - skipped}
    )


def _migrate_early_stopping(
    setup: RunSetup, checkpoint: TrainingCheckpoint, run: RunState, changes: list[str]
) -> EarlyStoppingState:
    """Keep the best epoch if it is still valid, and apply the new patience. Or else reset."""
    state, stopper, optimizer = run.stopping, setup.stopper, setup.loop.optimizer
    assert state is not None and stopper is not None
    stored = read_options(checkpoint.identity)["early_stopping"]  # [patience, min_delta, mode]
    is_comparable = stored and stored[-1] == stopper.mode and _SCORE_CHANGES.isdisjoint(changes)
    # The stored best model would lack the zeros or the bounds that a new optimizer guarantees.
    has_constraints = optimizer.chain.zeroed | optimizer.chain.constrained
    is_feasible = not has_constraints or _OPTIMIZER_CHANGES.isdisjoint(changes)
    # The best epoch may also precede the step at which the optimizer became ready.
    fraction = (int(state.best_index) + 1) / max(int(run.epoch), 1)
    if is_comparable and is_feasible and optimizer.is_ready(run.opt_state, fraction):
        stalled_count = int(state.evaluations - state.best_index) - 1
        return state._replace(stop=state.stop & (stalled_count >= stopper.patience))
    state = stopper.init((setup.loop.get_evaluation_model(run), run.means))
    return state._replace(best_index=run.epoch - 1, evaluations=jnp.copy(run.epoch))
