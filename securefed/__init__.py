"""Exact secure sums, and causal learning on data that may not be pooled."""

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
    StudyError,
)
from securefed.federation.connection import Connection, Transport
from securefed.federation.coordinator import Coordinator
from securefed.federation.holder import KeyHolder
from securefed.federation.keys import PrivateKeys, PublicKeys
from securefed.federation.site import Site
from securefed.federation.study import Study
from securefed.federation.total import Total
from securefed.transports.memory import MemoryTransport
from securefed.version import __version__

__all__ = [
    "CohortError",
    "Connection",
    "Coordinator",
    "Encoding",
    "InputError",
    "KeyHolder",
    "MemoryTransport",
    "MessageError",
    "PrivateKeys",
    "ProtocolError",
    "PublicKeys",
    "RefusalError",
    "SecureAggregator",
    "SecureFedError",
    "Site",
    "Study",
    "StudyError",
    "Total",
    "Transport",
    "__version__",
    "available_backends",
    "load_backend",
    "secure_sum",
]
