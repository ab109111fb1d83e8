"""The built-in analyses.

Each method has two sides. Its statistics run at the sites, on the rows. Its solvers run at the coordinator, and see
only the totals of those statistics. In `ishc/`, `ece/` and `describe/` the same file names mean the same things:

- `statistics.py`: what a site computes.
- `private.py`: the form of the method under differential privacy.
- `result.py`: the result, and its JSON file.
- `wording.py`: the warnings and notes that the result can carry.
"""
