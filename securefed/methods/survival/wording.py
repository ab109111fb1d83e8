"""The warnings and notes that survival curves can carry."""

from collections.abc import Mapping, Sequence

from securefed.errors import quoted
from securefed.results.remarks import Remark, note, warning

NOISY_COUNTS = note(
    "Each interval's counts have noise, which the confidence intervals include. The numbers at risk may be off by a "
    "few patients."
)


def blurred_too(what: str) -> Remark:
    return note(f"{what} are blurred too, since exact ones were released before for nearly the same patients.")


def merged_steps(least: int) -> Remark:
    return note(
        f"So that no step shows one patient's time, intervals were merged until each holds about {least} events or "
        f"more, and medians are interpolated. A curve ends where fewer than {least} patients are at risk."
    )


def times_moved(edges: Mapping[float, float]) -> Remark:
    moves = ", ".join(f"{time:g} at {edge:g}" for time, edge in edges.items())
    return warning(f"the sites count only between round times, so the table gives the survival for {moves}")


def few_at_risk(arms: Sequence[str]) -> Remark:
    return warning(
        f"in {quoted(arms)}, too few patients had entered to estimate the curve at some times, and it is flat there; "
        "the curve is therefore conditional on surviving those times"
    )
