"""Static analysis of an Optax chain, which rejects a misplaced jaxreg transformation.

1. `_marks`: each jaxreg transformation annotates its inputs and outputs in the jaxpr.
2. `_interpreter` evaluates that jaxpr in NumPy, with one scalar per array. `_scalar_rules` has
   the rule of each primitive, and `_values` tracks dependencies and the learning rate.
3. `_probes` chooses the inputs of that evaluation, and records the values at each mark.
4. `_validator` compares the records with the annotations, and returns `ChainProperties`.
"""
