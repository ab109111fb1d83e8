"""Exact secure sums, and causal analysis of data that may not be pooled.

The public names are listed in __init__.pyi. Each is imported on first use, so that a secure sum, `securefed --help`
and the pytest plugin never wait for pandas or SciPy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
