"""The fit check: whether the noise that a graph leaves is independent, as a linear model has it."""
