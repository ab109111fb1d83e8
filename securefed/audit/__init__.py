"""Asks whether a protocol shows a coalition more than the sum, whether sums give someone away, and whether ε holds."""

from typing import TYPE_CHECKING, Any

from securefed.audit.findings import Finding, Report
from securefed.audit.protocol_checks import audit_backend
from securefed.audit.recording import Recording, record

if TYPE_CHECKING:
    from securefed.audit.privacy_checks import audit_privacy

__all__ = ["Finding", "Recording", "Report", "audit_backend", "audit_privacy", "record"]


def __getattr__(name: str) -> Any:
    """The pytest plugin imports this package in every run, which should not wait for pandas and SciPy."""
    if name != "audit_privacy":
        raise AttributeError(f"module 'securefed.audit' has no attribute {name!r}")
    from securefed.audit.privacy_checks import audit_privacy

    return audit_privacy
