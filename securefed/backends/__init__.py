"""Ways to add integers so that only the sum is seen, and what it takes to write another."""

from securefed.backends.base import Backend, Job, Upload
from securefed.backends.registry import available_backends, load_backend
from securefed.integers import Integers

__all__ = ["Backend", "Integers", "Job", "Upload", "available_backends", "load_backend"]
