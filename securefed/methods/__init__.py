"""The built-in analyses. Each is statistics, which sites compute, and a solver, which sees only their sums."""
