"""The backends: protocols that add the sites' integers so that only the total is revealed.

This package exports what you need to write another one. Start with `Backend`.
"""

from securefed.arithmetic.integers import Integers
from securefed.backends.base import Backend, Job, Upload
from securefed.backends.registry import available_backends, load_backend

__all__ = ["Backend", "Integers", "Job", "Upload", "available_backends", "load_backend"]
