"""Runs the docstrings' examples, and checks the links of the Markdown pages."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxreg

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    importlib.import_module(m.name) for m in pkgutil.walk_packages(jaxreg.__path__, "jaxreg.")
]
NAMES = {"jax": jax, "jnp": jax.numpy, "np": np, "optax": optax, "jaxreg": jaxreg}
DOCTESTS = [
    test
    for module in MODULES
    for test in doctest.DocTestFinder().find(module, extraglobs=NAMES)
    if test.examples
]


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_docstring(test):
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_import_loads_no_extra_and_no_backend():
    # The device count can be set only while no backend has started.
    program = """
import sys, jax, jaxreg
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
heavy = {"flax", "orbax", "matplotlib", "sklearn", "pandas", "tqdm"} & set(sys.modules)
assert not heavy, heavy
"""
    subprocess.run([sys.executable, "-c", program], check=True)
