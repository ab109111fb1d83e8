"""Records the sums of a pipeline that runs in this process, and audits them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from securefed.audit.findings import Finding, Report, outcome_of
from securefed.audit.observing import ObservedSum, observing
from securefed.errors import InputError


@dataclass(repr=False)
class Recording:
    """Every recorded sum with its messages, keys and inputs. Keep it as secret as all the sites' data together."""

    sums: list[ObservedSum] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    """For each sum that was only partly seen, why it could not be recorded."""

    def audit(self) -> Report:
        """Run the output checks, which try to recover sites' inputs and people's rows from the recorded totals.

        If an analysis of linked tables was recorded, also check what each of its parties could see.
        """
        from securefed.audit.linked_checks import linked_findings
        from securefed.audit.output_checks import output_findings

        if not self.sums:
            reason = f" ({self.missed[0]})" if self.missed else ""
            raise InputError(
                f"no sum was recorded, so nothing can be audited{reason}; run the coordinator and all the sites in "
                "this process, inside the `with` block that records"
            )
        status, detail = outcome_of(self.missed, "the coordinator and every site were in this process")
        findings = (
            Finding("recorded", "every sum was seen whole", "not examined" if self.missed else status, detail),
            *output_findings(self.sums),
            *linked_findings(self.sums),
        )
        subject = "1 recorded sum" if len(self.sums) == 1 else f"{len(self.sums)} recorded sums"
        return Report(subject, findings)


@contextmanager
def record() -> Iterator[Recording]:
    """Record each sum that is made in this process inside the `with` block. Then call the recording's `audit()`."""
    recording = Recording()
    with observing(recording.sums.append, missed=recording.missed):
        yield recording
