"""Tracing a model on synthetic inputs."""

import pytest

from jaxreg.graph import try_trace


def test_try_trace_returns_result():
    assert try_trace(lambda apply_fn, x: apply_fn(x) + 1, abs, -2) == 3


def test_try_trace_returns_none_on_model_error():
    assert try_trace(lambda apply_fn, x: apply_fn(x), lambda x: 1 / x, 0) is None


def test_try_trace_propagates_error_outside_model():
    with pytest.raises(ZeroDivisionError):
        try_trace(lambda apply_fn, x: 1 / apply_fn(x), abs, 0)
