"""Tests for leaks: in a backend's messages, in the totals that it releases, and in a claim of differential privacy.

The public names are listed in __init__.pyi. Each is imported on first use, because pytest imports this package for the
`leakage_audit` fixture in every project that has securefed installed.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
