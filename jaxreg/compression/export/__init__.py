"""Compact models, their saved form, packed weights and the sparsity report."""

from jaxreg.compression.export._compact import Compacted, compact, load_compact
from jaxreg.compression.export._pack import pack, unpack
from jaxreg.compression.export._report import sparsity_report
