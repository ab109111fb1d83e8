"""The codes with which a site can refuse a question.

A site's own error message could hold a value from its data, so that message never leaves the site. The coordinator
gets one code from a fixed list, and looks up the words itself. The list in force is `study.refusals`.
"""

from collections.abc import Mapping

from securefed.errors import RefusalError, SecureFedError

NO_INPUT, NO_EXAMPLES, NEW_EXAMPLES = "no-input", "no-examples", "new-examples"
DATA_CHANGED, FALSE_TOTAL, FAILED = "data-changed", "false-total", "failed"

# Each reason completes the sentence "site 'north' refused: ...".
REFUSALS = {
    NO_INPUT: "it has no input for this sum; offer values at that site first",
    NO_EXAMPLES: "it had examples in an earlier round and has none now, so it counts as absent",
    NEW_EXAMPLES: (
        "it had no examples in an earlier round, so comparing that round's total with this one would show how many it "
        "has now; use a study with a lower min_sites, in which sites may come and go"
    ),
    "not-finite": "a value or weight is NaN or infinite",
    "not-real": "its input is not made of real numbers",
    "past-bound": "a value, times its weight, is past the study's bound; rescale it, or agree on a larger bound",
    "layout": "its input has other shapes or keys than were asked for",
    "weight": "its weight is negative or out of range, or it is missing from a weighted sum or given in a plain one",
    "not-allowed": "the study does not allow that statistic, or those parameters",
    "oversized": "its upload would pass the study's limit on the size of a message, max_message_bytes",
    "budget": "it has answered as many questions as the study's max_sums allows; agree on a new study to ask more",
    "privacy-budget": (
        "its privacy budget does not cover this question; run `securefed ledger` at that site to see what is left"
    ),
    "other-cohort": (
        "its data were summed before with another cohort of sites, and the two totals could be subtracted; to allow "
        "that, run `securefed approve --new-cohort` at that site"
    ),
    "other-weights": (
        "it answered this on the same data with another weight, and the two totals could be subtracted; to allow "
        "that, run `securefed approve --new-cohort` at that site"
    ),
    DATA_CHANGED: "its data have changed since this analysis began, or while a long input was being sent; run it again",
    FALSE_TOTAL: (
        "an earlier total that the coordinator passed on does not fit the sites' proofs of their inputs, so the "
        "coordinator or some site is faulty"
    ),
    "other-model": "the action, model or config that it was sent is not the one that the question names",
    "declined": "its operator declined the release",
    "bad-input": "its data cannot be used; the cause is shown only at that site",
    FAILED: "it could not compute the statistic; the cause is shown only at that site",
}


def known_code(code: str, reasons: Mapping[str, str]) -> str:
    """Return the code if it is on the list, and otherwise "failed"."""
    return code if code in reasons else FAILED


def code_of(error: Exception | None, reasons: Mapping[str, str]) -> str:
    """Return the code that a site may send in place of this error."""
    return known_code(error.code, reasons) if isinstance(error, SecureFedError) else FAILED


def refusal_of(site: str, code: str, reasons: Mapping[str, str]) -> RefusalError:
    """Return the error that the coordinator raises when a site has sent this code."""
    return RefusalError(f"site {site!r} refused: {reasons[code]}", code, site)
