"""Model compression: layer-wise calibration, pruning and export."""

from jaxreg.compression.calibration import pruning_error
from jaxreg.compression.export import (
    Compacted,
    compact,
    load_compact,
    pack,
    sparsity_report,
    unpack,
)
from jaxreg.compression.pruning import (
    KeepZerosState,
    SparsifyState,
    keep_zeros,
    prune,
    sparsify,
)
