"""Penalized linear, logistic and Poisson models."""

from jaxreg.linear._fit import cross_validate, fit, path
from jaxreg.linear._model import Model
from jaxreg.linear._tables._conversion import MatrixLike
from jaxreg.linear._validation._cross_validation import CrossValidation
from jaxreg.solvers import Path

__all__ = ["CrossValidation", "Model", "Path", "cross_validate", "fit", "path"]
