"""The feature matrix X as the solver reads it: copied to the device, or left on the host."""
