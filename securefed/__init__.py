"""Exact secure sums, and causal learning on data that may not be pooled."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from securefed.version import __version__

if TYPE_CHECKING:
    from securefed.aggregator.summing import SecureAggregator, secure_sum
    from securefed.analysis.opening import ask, open_session
    from securefed.analysis.statistic import Statistic
    from securefed.arithmetic.encoding import Encoding
    from securefed.backends import available_backends, load_backend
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
    from securefed.methods.describe.baseline import fed_describe
    from securefed.methods.describe.result import Baseline
    from securefed.methods.ece.estimate import fed_ece
    from securefed.methods.ece.result import Effects
    from securefed.methods.forecast import forecast_noise
    from securefed.methods.graphs.knowledge import Knowledge
    from securefed.methods.ishc.discover import fed_ishc
    from securefed.methods.ishc.result import Discovery
    from securefed.methods.loading import load_result
    from securefed.privacy.guarantee import Privacy
    from securefed.protocol.connection import Connection, Transport
    from securefed.protocol.coordinator import Coordinator
    from securefed.protocol.holder import KeyHolder
    from securefed.protocol.keys import PrivateKeys, PublicKeys
    from securefed.protocol.site import Site
    from securefed.protocol.total import Total
    from securefed.protocol.transports.in_memory import MemoryTransport
    from securefed.results.result import Result, save_report
    from securefed.results.sections import TableSection
    from securefed.tables.coverage import Coverage
    from securefed.tables.rows import Rows
    from securefed.tables.rule_settings import Rules
    from securefed.tables.schema import Column, Schema
    from securefed.tables.sites import draft_schema
    from securefed.tables.study import Study

# Each name loads on first use, so that a secure sum never waits for pandas, SciPy or NetworkX.
_HOMES = {
    "aggregator.summing": ("SecureAggregator", "secure_sum"),
    "tables.coverage": ("Coverage",),
    "analysis.opening": ("ask", "open_session"),
    "tables.rows": ("Rows",),
    "results.sections": ("TableSection",),
    "analysis.statistic": ("Statistic",),
    "backends": ("available_backends", "load_backend"),
    "methods.describe.baseline": ("fed_describe",),
    "methods.describe.result": ("Baseline",),
    "results.result": ("Result", "save_report"),
    "methods.ece.estimate": ("fed_ece",),
    "methods.ece.result": ("Effects",),
    "methods.ishc.discover": ("fed_ishc",),
    "methods.ishc.result": ("Discovery",),
    "methods.graphs.knowledge": ("Knowledge",),
    "methods.loading": ("load_result",),
    "methods.forecast": ("forecast_noise",),
    "privacy.guarantee": ("Privacy",),
    "arithmetic.encoding": ("Encoding",),
    "errors": (
        "CohortError",
        "InputError",
        "MessageError",
        "ProtocolError",
        "RefusalError",
        "SecureFedError",
        "SecureFedWarning",
        "StudyError",
        "WaitingError",
    ),
    "protocol.connection": ("Connection", "Transport"),
    "protocol.coordinator": ("Coordinator",),
    "protocol.holder": ("KeyHolder",),
    "protocol.keys": ("PrivateKeys", "PublicKeys"),
    "tables.rule_settings": ("Rules",),
    "tables.schema": ("Column", "Schema"),
    "protocol.site": ("Site",),
    "tables.study": ("Study",),
    "protocol.total": ("Total",),
    "tables.sites": ("draft_schema",),
    "protocol.transports.in_memory": ("MemoryTransport",),
}

__all__ = [
    "Baseline",
    "CohortError",
    "Column",
    "Connection",
    "Coordinator",
    "Coverage",
    "Discovery",
    "Effects",
    "Encoding",
    "InputError",
    "KeyHolder",
    "Knowledge",
    "MemoryTransport",
    "MessageError",
    "Privacy",
    "PrivateKeys",
    "ProtocolError",
    "PublicKeys",
    "RefusalError",
    "Result",
    "Rows",
    "Rules",
    "Schema",
    "SecureAggregator",
    "SecureFedError",
    "SecureFedWarning",
    "Site",
    "Statistic",
    "Study",
    "StudyError",
    "TableSection",
    "Total",
    "Transport",
    "WaitingError",
    "__version__",
    "ask",
    "available_backends",
    "draft_schema",
    "fed_describe",
    "fed_ece",
    "fed_ishc",
    "forecast_noise",
    "load_backend",
    "load_result",
    "open_session",
    "save_report",
    "secure_sum",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"securefed.{module}"), name))
    if name in ("audit", "backends", "conformance", "deploy"):
        return import_module(f"securefed.{name}")
    raise AttributeError(f"module 'securefed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
