"""Sparsity patterns, one-shot pruning (`prune`) and pruning during training (`sparsify`).

Both functions parse `structure=` into a `SparsityPattern` (`_patterns.py`). Start reading at
`_prune.py` for one-shot pruning, and at `_sparsify.py` for pruning during training.
"""

from jaxreg.compression.pruning._cutoffs import Cutoffs  # Pickles look for it here.
from jaxreg.compression.pruning._keep_zeros import KeepZerosState, keep_zeros
from jaxreg.compression.pruning._prune import prune
from jaxreg.compression.pruning._sparsify import SparsifyState, sparsify
