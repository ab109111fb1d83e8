"""Exact secure sums, and causal learning on data that may not be pooled."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from securefed.aggregator import SecureAggregator, secure_sum
from securefed.backends import available_backends, load_backend
from securefed.encoding import Encoding
from securefed.errors import (
    CohortError,
    InputError,
    MessageError,
    ProtocolError,
    RefusalError,
    SecureFedError,
    SecureFedWarning,
    StudyError,
    WaitingError,
)
from securefed.federation.connection import Connection, Transport
from securefed.federation.coordinator import Coordinator
from securefed.federation.holder import KeyHolder
from securefed.federation.keys import PrivateKeys, PublicKeys
from securefed.federation.rules import Rules
from securefed.federation.site import Site
from securefed.federation.study import Study
from securefed.federation.total import Total
from securefed.transports.memory import MemoryTransport
from securefed.version import __version__

if TYPE_CHECKING:
    from securefed.causal.ece.estimate import fed_ece
    from securefed.causal.ece.result import Effects
    from securefed.causal.ishc.discover import fed_ishc
    from securefed.causal.ishc.result import Discovery
    from securefed.causal.knowledge import Knowledge
    from securefed.causal.loading import load_result

# These bring pandas, SciPy and NetworkX with them, which a secure sum does not need.
_ON_FIRST_USE = {
    "Discovery": "causal.ishc.result",
    "Effects": "causal.ece.result",
    "fed_ece": "causal.ece.estimate",
    "Knowledge": "causal.knowledge",
    "load_result": "causal.loading",
    "fed_ishc": "causal.ishc.discover",
}

__all__ = [
    "CohortError",
    "Connection",
    "Coordinator",
    "Discovery",
    "Effects",
    "Encoding",
    "InputError",
    "KeyHolder",
    "Knowledge",
    "MemoryTransport",
    "MessageError",
    "PrivateKeys",
    "ProtocolError",
    "PublicKeys",
    "RefusalError",
    "Rules",
    "SecureAggregator",
    "SecureFedError",
    "SecureFedWarning",
    "Site",
    "Study",
    "StudyError",
    "Total",
    "Transport",
    "WaitingError",
    "__version__",
    "available_backends",
    "fed_ece",
    "fed_ishc",
    "load_backend",
    "load_result",
    "secure_sum",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'securefed' has no attribute {name!r}")
    return getattr(import_module(f"securefed.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return __all__
