"""Variants of a backend, with which conformance and the audit look inside it while the real parties run it."""

from dataclasses import asdict
from typing import Any, TypeVar

from securefed.backends.base import Backend

SomeBackend = TypeVar("SomeBackend", bound=Backend)


def altered(backend: SomeBackend, **methods: Any) -> SomeBackend:
    """Return the same backend with some methods replaced."""
    kind: type[SomeBackend] = type(type(backend).__name__, (type(backend),), methods)
    return kind(**asdict(backend))
