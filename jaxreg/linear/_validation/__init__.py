"""The choice of a strength by k-fold or approximate leave-one-out (LOO) cross-validation."""
