"""What the methods share under differential privacy: one noisy sum of moments, and inference that allows for the noise.

A site clips its rows (`box.py`) and sums their products (`statistic.py`). The coordinator reads the noisy total
(`moments.py`), and runs regressions on it (`covariance.py`).
"""
