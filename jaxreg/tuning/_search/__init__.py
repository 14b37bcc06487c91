"""Bayesian optimization in NumPy, independent of how a trial is trained.

`_proposals` chooses the next point of the unit cube from the scores of earlier ones, with the
model in `_gaussian_process`.
"""
