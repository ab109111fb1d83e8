"""Records the sums of a pipeline that runs in this process, and audits them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from securefed.audit.findings import Finding, Report, outcome_of
from securefed.audit.observing import ObservedSum, observing
from securefed.errors import InputError


@dataclass(repr=False)
class Recording:
    """Every sum with its messages, keys and inputs. It is as secret as all the sites' data together."""

    sums: list[ObservedSum] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    """Why each other sum, of which only a part was seen, could not be recorded."""

    def audit(self) -> Report:
        """Check what the recorded sums showed and gave away."""
        from securefed.audit.output_checks import CHECKS

        if not self.sums:
            raise InputError(
                f"no sum was recorded, so nothing can be audited{''.join(f' ({why})' for why in self.missed[:1])}; "
                "run the coordinator and the sites in this process, inside the block"
            )
        status, detail = outcome_of(self.missed, "the coordinator and every site were in this process")
        findings = (
            Finding("recorded", "every sum was seen whole", "not examined" if self.missed else status, detail),
            *(Finding(check, claim, *run(self.sums)) for check, claim, run in CHECKS),
        )
        return Report(f"{len(self.sums)} recorded sum{'s' * (len(self.sums) > 1)}", findings)


@contextmanager
def record() -> Iterator[Recording]:
    """Record each sum that in-process sites make inside the block."""
    recording = Recording()
    with observing(recording.sums.append, missed=recording.missed):
        yield recording
