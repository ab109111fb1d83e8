"""Makes variants of a backend, so that the conformance checks and the audit can watch it while real parties run it."""

from dataclasses import asdict
from typing import Any, TypeVar

from securefed.backends.base import Backend

SomeBackend = TypeVar("SomeBackend", bound=Backend)


def altered(backend: SomeBackend, **methods: Any) -> SomeBackend:
    """Return a backend with the same options, whose class is a subclass with these methods replaced."""
    kind: type[SomeBackend] = type(type(backend).__name__, (type(backend),), methods)
    return kind(**asdict(backend))
