"""What an audit reports."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, Literal

from securefed.errors import InputError, unknown
from securefed.names import listed

Status = Literal["passed", "failed", "not applicable", "not examined"]
Outcome = tuple[Status, str]
"""What a check returns: its status, and a sentence on what it found or tried."""


@dataclass(frozen=True)
class Finding:
    """The result of one check.

    Attributes:
        check: The check's name, such as "isolation".
        claim: What is true if nothing leaks.
        status: "not applicable" means that there was nothing to check, and "not examined" that the check could not run.
        detail: What the attack recovered if the check failed, and otherwise what it tried.
    """

    check: str
    claim: str
    status: Status
    detail: str

    @property
    def is_clear(self) -> bool:
        return self.status in ("passed", "not applicable")


@dataclass(frozen=True)
class Report:
    """The findings of one audit. `report["isolation"]` gives one finding. A failure may quote secret data."""

    subject: str
    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        """Whether every check that applies ran, and found no leak."""
        return all(finding.is_clear for finding in self.findings)

    def __getitem__(self, check: str) -> Finding:
        named = {finding.check: finding for finding in self.findings}
        if check not in named:
            raise InputError(unknown("check", check, named))
        return named[check]

    def assert_passed(self, allow: Collection[str] = ()) -> None:
        """Raise AssertionError with the report, unless every check that failed or could not run is in `allow`."""
        accepted = [self[check] for check in listed(allow)]
        if not all(finding.is_clear or finding in accepted for finding in self.findings):
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        findings = [asdict(finding) for finding in self.findings]
        return {
            "format": "securefed audit",
            "version": 1,
            "subject": self.subject,
            "passed": self.passed,
            "checks": findings,
        }

    def __str__(self) -> str:
        if self.passed:
            headline = "no leak found"
        elif any(finding.status == "failed" for finding in self.findings):
            headline = "LEAK FOUND"
        else:
            headline = "NOT PASSED, SINCE NOT ALL COULD BE EXAMINED"
        lines = [f"Audit of {self.subject}: {headline}"]
        for finding in self.findings:
            lines += [f"{finding.status:>14}  {finding.check}: {finding.claim}", f"{'':16}{finding.detail}"]
        return "\n".join(lines)


def shown(numbers: Iterable[float]) -> str:
    """List the first four of some recovered numbers for a finding, as in "[1.5, 20, 3, 7, …]"."""
    first = [f"{number:.6g}" for number in islice(numbers, 5)]
    if len(first) == 5:
        first[-1] = "…"
    return f"[{', '.join(first)}]"


def outcome_of(leaks: Iterable[str], otherwise: str) -> Outcome:
    """Fail with the first few descriptions of leaks. If there are none, pass with `otherwise` as the detail."""
    found = list(dict.fromkeys(leaks))
    if not found:
        return "passed", otherwise
    detail = "; ".join(found[:3])
    if len(found) > 3:
        detail += f"; and {len(found) - 3} more"
    return "failed", detail
