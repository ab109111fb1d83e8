"""Attacks on the totals that a pipeline released. `output_checks.py` lists them."""
