"""Analyses of a traced function: its operations, tied units, matmuls, constants and FLOPs.

Start with `_graph.py` for the representation, `_primitives.py` for the table of facts about
primitives, and `_evaluation.py` for the evaluator.
"""

from jaxreg.graph._channel_groups import ChannelGroup, HiddenGroup, find_channel_groups
from jaxreg.graph._constants import PartialValue, propagate_constants
from jaxreg.graph._derivatives import are_derivatives_rowwise, replace_derivative
from jaxreg.graph._evaluation import (
    Values,
    apply_op,
    evaluate_compacted,
    evaluate_ops,
    select_ops,
)
from jaxreg.graph._graph import Graph, Op
from jaxreg.graph._matmuls import WeightMatmul, find_weight_matmuls
from jaxreg.graph._param_views import (
    BiasTerm,
    ParamView,
    compute_bias_update,
    find_bias,
    find_param_view,
    is_rearrangement,
    split_stacks,
)
from jaxreg.graph._rowwise import PAIR_SIZE, are_constants_equal, compare_traces, is_rowwise
from jaxreg.graph._rules import KeptIndices
from jaxreg.graph._sharding import apply_unsharded, shard_like, unshard_array
from jaxreg.graph._traced_model import TracedModel, find_units
from jaxreg.graph._tracing import (
    ApplyFn,
    BatchIndices,
    RejectedInputsError,
    find_batch_candidates,
    get_batch_size,
    partition_inputs,
    replace_batch_size,
    trace_model,
    try_trace,
    wrap_errors,
)
from jaxreg.graph._training_mode import check_inference_mode
from jaxreg.graph._units import Units, count_flops, gather_kept_indices
