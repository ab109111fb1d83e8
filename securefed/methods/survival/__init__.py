"""Survival curves, numbers at risk, medians and the log-rank test."""
