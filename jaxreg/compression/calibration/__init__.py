"""Layer-wise compression of a trained model, guided by unlabelled calibration batches.

`compress_layers` visits the layers of a traced model in order, and passes each one's kernel and
`LayerStatistics` to a `LayerCompressor`. To add a compression method, implement that protocol:

    calibration = Calibration("my_method", apply_fn, params, batches, where, mask)
    compressor = MyCompressor(calibration.select_layers())
    return compress_layers(calibration, compressor, progress)

`tests/compression/test_compress_layers.py` has a complete example.
"""

from jaxreg.compression.calibration._calibration import Calibration
from jaxreg.compression.calibration._compress_layers import LayerCompressor, compress_layers
from jaxreg.compression.calibration._coverage import (
    ExpertKey,
    RowCoverage,
    compress_experts,
    drop_undersampled_experts,
)
from jaxreg.compression.calibration._layers import Layer, find_layers
from jaxreg.compression.calibration._output_error import pruning_error
from jaxreg.compression.calibration._statistics import (
    LayerStatistics,
    Matrices,
    ScaledProblem,
    compute_damping,
    scale_inputs,
)
