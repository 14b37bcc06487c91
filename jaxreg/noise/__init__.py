"""Dropout and its random bits."""

from jaxreg.noise._bits import (
    derive_seed,
    draw_seed,
    generate_bits,
    mix_bits,
    sample_normal,
    sample_uniform,
)
from jaxreg.noise._dropout import check_dropout_rate, dropout, is_dropout_disabled
