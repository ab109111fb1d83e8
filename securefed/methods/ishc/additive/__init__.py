"""The search behind the later stages of `method="auto"`.

In an *additive* model each variable is a sum of one function of each cause, plus independent noise. A function is a
straight line or a spline. One sum of products gives every regression (`regressions.py`), the entropies of the residuals
score a causal order (`entropy.py`), and `search.py` improves the order. `splines.py` places the knots.
"""
