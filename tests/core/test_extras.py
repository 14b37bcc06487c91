import tomllib
from pathlib import Path

import pytest

from jaxreg._core._extras import REQUIREMENTS, require_extra

ROOT = Path(__file__).parents[2]


def test_missing_extra_error_matches_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert all(project["optional-dependencies"][x] == REQUIREMENTS[x] for x in REQUIREMENTS)
    message = "Drawing needs jaxreg's 'plot' extra .* pip install \"matplotlib"
    with pytest.raises(ModuleNotFoundError, match=message), require_extra("plot", "Drawing"):
        import no_such_module  # noqa: F401
