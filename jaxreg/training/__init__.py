"""`fit`, early stopping, checkpoints and placement on devices."""

from jaxreg.training._arguments import (
    build_device_loop,
    check_run_arguments,
    check_run_length,
    check_weights_apply,
    count_batches,
)
from jaxreg.training._batches import ExampleTable, RowCounts, RowSelection
from jaxreg.training._data import (
    BatchStream,
    Data,
    DataSource,
    SampleWeights,
    build_data_source,
    concatenate_tables,
    explain_divergence,
    get_batch_types,
    is_stream,
)
from jaxreg.training._device_loop import DeviceLoop, EpochInputs, RowScores
from jaxreg.training._early_stopping import EarlyStopping, EarlyStoppingState, Mode, check_mode
from jaxreg.training._fingerprints import describe_exactly
from jaxreg.training._fit import Run, fit
from jaxreg.training._host_loop import CallPacer, HostLoop, Source
from jaxreg.training._identity import RunSetup, compute_identity, get_program_digests
from jaxreg.training._identity_comparison import check_identity
from jaxreg.training._jaxpr_digest import hash_code, hash_jaxpr, hash_text, list_code_objects
from jaxreg.training._loss_outputs import DatasetMetric, Metrics, OutputLayout, Weighted
from jaxreg.training._metric_mode import infer_mode, resolve_mode
from jaxreg.training._model import (
    InitFunction,
    ModelStructure,
    call_init_function,
    is_init_function,
    restructure_like,
)
from jaxreg.training._output_analysis import LINEAR_UNARY_OPS, make_value_identifier
from jaxreg.training._placement import Placement
from jaxreg.training._predictions import PooledPredictions
from jaxreg.training._run_state import RunState, Variables, add_prefix
