"""`prune`: one-shot pruning of a trained model.

It validates the target, and runs `compress_layers` with one of two compressors: `WeightPruner`
for scattered zeros, or `UnitPruner` for whole units.
"""

from collections.abc import Callable, Iterable
from typing import Literal

from jaxreg._core import PyTree, check_scalar, is_traced
from jaxreg.compression.calibration import Calibration, compress_layers
from jaxreg.compression.pruning._allocation import PruningTarget
from jaxreg.compression.pruning._patterns import (
    TARGET_RANGE,
    Structure,
    UnitPattern,
    parse_structure,
)
from jaxreg.compression.pruning._unit_pruning import UnitPruner
from jaxreg.compression.pruning._weight_pruning import WeightPruner
from jaxreg.graph import ApplyFn
from jaxreg.selection import Where


def prune(
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    target: float,
    *,
    structure: Structure = None,
    where: Where = None,
    per_layer: bool = False,
    share_of: Literal["count", "flops"] = "count",
    mask: Callable[..., PyTree] | None = None,
    progress: bool = False,
) -> PyTree:
    """Set a fraction `target` of a trained model's weights to zero, without labels or training.

    For each layer in turn, it selects the weights to remove, and refits the other weights and
    the bias to reproduce the dense model's output. Existing zeros in a kernel are preserved.
    Unsupported weights, such as embeddings, are named in a logged warning and do not count
    towards `target`. A layer or an expert that too few rows reach is pruned by magnitude, and
    is also named in a warning.

    Args:
        apply_fn: The model in inference mode, as `apply_fn(params, *inputs)`.
        params: The model's parameters. They are not modified.
        batches: A list, or another re-iterable, of typical inputs. Each item is the one input,
            or a tuple of them.
        target: The fraction of the selected weights, or of the units, to prune, in `[0, 1)`.
        structure: None for single weights; `"2:4"` or another N:M along the inputs; a block
            shape such as `(4, 4)`; `"channels"` or `"heads"`; or, for both of those, `"units"`
            or the result of `find_units`.
        where: The kernels to prune; with units, those whose outputs may be removed. By default,
            all kernels in the trace.
        per_layer: Whether to prune each layer to `target`, instead of pruning sensitive layers
            less.
        share_of: `"flops"` makes `target` a fraction of the whole model's FLOPs.
        mask: Maps one batch's inputs to a mask that is false for padding.
        progress: Whether to show a progress bar.

    Returns:
        Parameters of the same structure, shapes and dtypes. `compact` removes dead units from
        them, and `pack` stores scattered zeros.

    References:
        - Frantar and Alistarh (2023), "SparseGPT", arXiv 2301.00774.
        - Meng et al. (2024), "ALPS", arXiv 2406.07831, and "OSSCAR", arXiv 2403.12983.

    Examples:
        The two hidden units are identical here, so one of them can replace both:

        >>> net = lambda p, x: jax.nn.relu(x @ p["W1"]) @ p["W2"]
        >>> params = {"W1": jnp.ones((1, 2)), "W2": jnp.array([[1.0], [2.0]])}
        >>> x = np.linspace(-1, 1, 100)[:, None]
        >>> prune(net, params, [x], 0.5, structure="units")["W2"].round(2).tolist()
        [[0.0], [3.0]]
    """
    if is_traced(target):
        raise TypeError("prune needs a concrete target: call it outside jit.")
    check_scalar("target", target, TARGET_RANGE)
    pattern = parse_structure(structure)
    pattern.check_target(target)
    if structure == "inputs":
        raise ValueError(
            "prune does not support structure='inputs': it removes a layer's inputs together "
            "with the units that produce them. Pass structure='units'."
        )
    if share_of not in ("count", "flops"):
        raise ValueError(f"share_of must be 'count' or 'flops', got {share_of!r}.")
    is_uniform = pattern.is_uniform or (per_layer and not isinstance(pattern, UnitPattern))
    if share_of == "flops" and is_uniform:
        raise ValueError(
            "share_of='flops' has no effect when N:M or per_layer=True fixes the sparsity of "
            "each layer. Remove share_of=."
        )
    pruning_target = PruningTarget(float(target), per_layer, share_of == "flops")
    calibration = Calibration("prune", apply_fn, params, batches, where, mask)
    pruner = (
        UnitPruner(calibration, pattern, pruning_target)
        if isinstance(pattern, UnitPattern)
        else WeightPruner(calibration, pattern, pruning_target)
    )
    if not target:
        return calibration.get_params()
    return compress_layers(calibration, pruner, progress)
