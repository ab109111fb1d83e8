"""Secure sums with all parties in one process: for pipelines that already hold every input, and for trials."""
