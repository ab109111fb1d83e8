"""Records the sums of a pipeline that runs in this process, and audits them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from securefed.audit.findings import Finding, Report
from securefed.audit.observing import ObservedSum, observing
from securefed.errors import InputError


@dataclass(repr=False)
class Recording:
    """Every sum with its messages, keys and inputs. It is as secret as all the sites' data together."""

    sums: list[ObservedSum] = field(default_factory=list)

    def audit(self) -> Report:
        """Check what the recorded sums showed and gave away."""
        from securefed.audit.output_checks import CHECKS

        if not self.sums:
            raise InputError(
                "no sum was recorded, so nothing can be audited; call secure_sum, SecureAggregator.sum, fed_ishc or "
                "fed_ece on in-process sites inside the block"
            )
        findings = tuple(Finding(check, claim, *run(self.sums)) for check, claim, run in CHECKS)
        return Report(f"{len(self.sums)} recorded sum{'s' * (len(self.sums) > 1)}", findings)


@contextmanager
def record() -> Iterator[Recording]:
    """Record each sum that in-process sites make inside the block."""
    recording = Recording()
    with observing(recording.sums.append):
        yield recording
