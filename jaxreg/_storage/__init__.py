"""Checkpoint directories, locks, checksums, records and readers of older formats.

Orbax, filelock and flatbuffers belong to the `checkpoint` extra, and are imported on first use.
"""

from jaxreg._storage._checkpoint_directory import (
    CheckpointDirectory,
    DirectoryFormat,
    open_checkpoint_directory,
    read_arrays,
    read_record,
)
from jaxreg._storage._files import StoragePath
from jaxreg._storage._model_directory import (
    FORMAT_1_PROGRAM_NAME,
    StoredModel,
    check_model_destination,
    read_model,
    write_model,
)
from jaxreg._storage._multihost import broadcast_from_first_host, copy_to_host, gather_to_numpy
from jaxreg._storage._training_checkpoint import (
    TrainingCheckpoint,
    make_training_format,
    read_training_checkpoint,
    save_training_checkpoint,
)
