"""Validates the arguments that `fit` and `tune` share, and builds their `DeviceLoop`."""

from collections.abc import Callable

import numpy as np

from jaxreg._core import PyTree, WeakFunction, check_count, check_key
from jaxreg.penalties import check_plain_loss
from jaxreg.training._data import Data, check_finite_stream
from jaxreg.training._device_loop import DeviceLoop
from jaxreg.training._early_stopping import EarlyStopping
from jaxreg.training._loss_outputs import OutputLayout
from jaxreg.training._model import ModelStructure
from jaxreg.transforms import OptimizerAdapter

_MAX_COUNT = 2**31 - 1


def check_run_arguments(
    caller: str,
    loss_fn: object,
    key: object,
    stopper: object,
    validation: Data,
    validation_weight: object,
) -> None:
    check_plain_loss(loss_fn, caller)
    check_key(caller, key)
    if stopper is not None and not isinstance(stopper, EarlyStopping):
        raise TypeError(f"early_stopping must be a jaxreg.EarlyStopping, got {stopper!r}.")
    if validation is None and validation_weight is not None:
        raise ValueError("validation_weight needs validation=.")
    check_finite_stream("validation", validation, "Do not repeat it.")


def check_run_length(
    caller: str, data: Data, epochs: int | None, steps: int | None, eval_every: int | None
) -> int:
    """Check the arguments, and return the epoch limit: `epochs`, or the largest int32."""
    if (epochs is None) == (steps is None):
        raise TypeError(
            f"{caller} needs exactly one of epochs= and steps=, got {epochs=} and {steps=}."
        )
    for name, count in {"epochs": epochs, "steps": steps, "eval_every": eval_every}.items():
        if count is not None:
            check_count(name, count)
            if count > _MAX_COUNT:
                raise ValueError(f"{name} must be at most {_MAX_COUNT}, got {count}.")
    if epochs is None:
        return _MAX_COUNT
    if eval_every is not None:
        raise ValueError("eval_every counts steps, so it needs steps= instead of epochs=.")
    check_finite_stream("data", data, "Pass steps= instead of epochs=.")
    return int(epochs)


def build_device_loop(
    loss_fn: Callable[..., PyTree],
    structure: ModelStructure,
    has_aux: bool,
    batch_size: int | None,
    shuffle: bool,
    eval_every: int | None,
    monitor: str,
) -> DeviceLoop:
    """Return a loop without an optimizer. The caller must keep `loss_fn` alive."""
    if batch_size is not None:
        check_count("batch_size", batch_size)
    weak_loss_fn = WeakFunction(loss_fn)
    return DeviceLoop(
        loss_fn=weak_loss_fn,
        optimizer=OptimizerAdapter(None),
        structure=structure,
        has_aux=has_aux,
        batch_size=batch_size,
        shuffle=shuffle,
        eval_every=eval_every and int(eval_every),
        monitor=monitor,
        cache_key=(weak_loss_fn,),
    )


def check_weights_apply(layout: OutputLayout, *weights: object) -> None:
    """Raise if there are sample `weights`, and an output that is already averaged."""
    if layout.scalars and any(x is not None for x in weights):
        raise ValueError(
            f"The {layout.scalars[0]} from loss_fn is a scalar, so sample_weight and "
            "validation_weight cannot weight its rows. Return one value per example."
        )


def count_batches[Count: (int, np.ndarray)](row_count: Count, batch_size: int | None) -> Count:
    """Return the number of batches in an epoch of `row_count` rows, elementwise."""
    return -(-row_count // (batch_size or row_count))
