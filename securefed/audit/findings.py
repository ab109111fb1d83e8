"""What an audit reports."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, Literal

from securefed.errors import InputError, unknown

Status = Literal["passed", "failed", "not applicable", "not examined"]
Outcome = tuple[Status, str]


@dataclass(frozen=True)
class Finding:
    check: str
    claim: str
    status: Status
    detail: str

    @property
    def is_clear(self) -> bool:
        return self.status in ("passed", "not applicable")


@dataclass(frozen=True)
class Report:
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
        accepted = [self[check] for check in ([allow] if isinstance(allow, str) else allow)]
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
        outcome = "no leak found" if self.passed else "NOT PASSED, SINCE NOT ALL COULD BE EXAMINED"
        if any(finding.status == "failed" for finding in self.findings):
            outcome = "LEAK FOUND"
        lines = [f"Audit of {self.subject}: {outcome}"]
        for finding in self.findings:
            lines += [f"{finding.status:>14}  {finding.check}: {finding.claim}", f"{'':16}{finding.detail}"]
        return "\n".join(lines)


def shown(numbers: Iterable[float]) -> str:
    """List the first few of some recovered numbers."""
    first = [f"{number:.6g}" for number in islice(numbers, 5)]
    return f"[{', '.join(first[:4])}{', …' * (len(first) > 4)}]"


def outcome_of(leaks: Iterable[str], otherwise: str) -> Outcome:
    """Fail with the first few leaks, if there are any."""
    found = list(dict.fromkeys(leaks))
    if not found:
        return "passed", otherwise
    return "failed", "; ".join(found[:3]) + (f"; and {len(found) - 3} more" if len(found) > 3 else "")
