"""The compiled working-set solver. `_programs` holds its entry points."""
