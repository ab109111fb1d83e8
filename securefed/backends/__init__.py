"""Ways to add integers so that only the sum is seen, and what it takes to write another."""

from securefed.arithmetic.integers import Integers
from securefed.backends.base import Backend, Job, Upload
from securefed.backends.registry import available_backends, load_backend

__all__ = ["Backend", "Integers", "Job", "Upload", "available_backends", "load_backend"]
