"""Imports of optional dependencies (the extras of pyproject.toml), with install hints."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax

# Mirrors pyproject.toml. `pip install jaxreg[extra]` would fail for a git or local install.
REQUIREMENTS = {
    "sklearn": ["scikit-learn>=1.10"],
    "flax": ["flax>=0.12.13"],
    "checkpoint": ["filelock>=4.8", "flatbuffers>=26.12.11", "orbax-checkpoint>=0.12.14"],
    "progress": ["tqdm>=4.70.2"],
    "optuna": ["optuna>=5.1"],
    "plot": ["matplotlib>=3.11.2"],
}


@contextlib.contextmanager
def require_extra(name: str, feature: str) -> Iterator[None]:
    """Add the install command of the extra `name` to an `ImportError` in the block."""
    try:
        yield
    except ImportError as error:
        packages = " ".join(f'"{requirement}"' for requirement in REQUIREMENTS[name])
        raise type(error)(
            f"{feature} needs jaxreg's {name!r} extra ({error}). Run: pip install {packages}",
            name=error.name,
        ) from error


def create_progress_bar(initial: int, total: int, unit: str) -> Any:
    with require_extra("progress", "progress=True"):
        from tqdm.auto import tqdm
    return tqdm(initial=initial, total=total, unit=unit, disable=jax.process_index() > 0)


def make_submodule_loader(package: str, *names: str) -> Callable[[str], ModuleType]:
    """Return a module `__getattr__` that imports the submodules `names` on first access."""

    def load_submodule(name: str) -> ModuleType:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return load_submodule
