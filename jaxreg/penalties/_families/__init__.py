"""The families of penalties and constraints: the subclasses of `Penalty`."""
