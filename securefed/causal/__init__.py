"""Causal discovery and effect estimation. Solvers see sums, never a table or one site's value."""
