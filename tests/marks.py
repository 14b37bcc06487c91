"""Marks for parametrized tests."""

import pytest


def mark_slow(*values):
    """One case for `parametrize` that runs only with --slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def mark_slow_except(cases, default_cases):
    """Cases for `parametrize`, of which only `default_cases` run without --slow."""
    cases = list(cases)
    assert all(case in cases for case in default_cases)
    return [
        case if case in default_cases else mark_slow(*(case if type(case) is tuple else [case]))
        for case in cases
    ]
