"""Regressions and AIPW, fitted from sums as if the sites' rows were stacked, with an intercept for each site.

`families.py` defines the kinds of regression. The sites send sums (`statistics.py`), on which the coordinator runs
Newton's method (`newton.py`), and `fits.py` turns the solution into effects.
"""
