"""The ways to fit the models that a plan needs. Each is a `Fitter`."""
