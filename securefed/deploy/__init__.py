"""Runs a study between separate machines, where each party has its own keys and its own ledger.

The public names are listed in __init__.pyi. Each is imported on first use, because a Flower node starts a new process
for every message, and must not wait for pandas and SciPy unless it reads a table.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
