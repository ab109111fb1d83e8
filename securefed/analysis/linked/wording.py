"""What a result says about the linking."""

from collections.abc import Sequence

from securefed.analysis.linked.matching import MatchCounts
from securefed.errors import InputError, quoted
from securefed.option_text import option
from securefed.results.remarks import Remark, note, warning
from securefed.tables.study import Study

NO_FIT_CHECK = "the fit check needs more than moments, and linked tables give only those"
_SAME_SPELLING = "check that the sites write the identifiers alike, with the same prefixes and dashes"
_FEW_MATCHED = 0.8
"""A result warns if a smaller share of the smallest table is matched."""


def cannot_be_linked(what: str, fix: str = "leave it out") -> InputError:
    """Return the error for an option or an analysis that linked tables do not allow."""
    return InputError(what + " is not possible with " + option("link") + ", " + fix, "not-allowed")


def needs_more_than_moments(what: str, fix: str = "leave it out") -> InputError:
    return cannot_be_linked(what, "since it needs more than moments; " + fix)


def too_few_matches(counts: MatchCounts, study: Study, needed: int) -> InputError:
    usable = f"{counts.complete:,} patients are at every site and have a value in every column"
    return InputError(
        f"too few matches on {study.link!r}: {usable}, and at least {needed:,} are needed. The tables have "
        f"{_sizes(counts, study)}; {_SAME_SPELLING}",
        "too-few-rows",
    )


def about_matches(counts: MatchCounts, study: Study, selective: Sequence[str]) -> list[Remark]:
    """Say who was matched. In the `selective` columns, the analysed patients differ from their site's others."""
    remarks = [
        note(
            f"Linked on {study.link}: {counts.matched:,} patients are at every site, and "
            f"{counts.at_any_site - counts.matched:,} are not. The tables have {_sizes(counts, study)}."
        )
    ]
    smallest = min(counts.at_each_site)
    if counts.matched < _FEW_MATCHED * smallest:
        remarks.append(
            warning(
                f"only {counts.matched:,} of the {smallest:,} patients in the smallest table are at every site, and "
                f"the result describes only those; if more should match, {_SAME_SPELLING}"
            )
        )
    if selective:
        remarks.append(
            warning(
                f"the analysed patients differ in {quoted(selective)} from those who are unmatched or lack a value at "
                "another site, so the result may be biased; find out why those patients are lost, above all if that "
                "can depend on their outcome"
            )
        )
    return remarks


def _sizes(counts: MatchCounts, study: Study) -> str:
    sizes = zip(study.site_names, counts.at_each_site, strict=True)
    return ", ".join(f"{patients:,} at {site}" for site, patients in sizes)
