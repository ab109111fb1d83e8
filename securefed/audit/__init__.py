"""Asks two questions: does a protocol show a coalition more than the sum, and does a sum give someone away?"""

from securefed.audit.findings import Finding, Report
from securefed.audit.protocol_checks import audit_backend
from securefed.audit.recording import Recording, record

__all__ = ["Finding", "Recording", "Report", "audit_backend", "record"]
