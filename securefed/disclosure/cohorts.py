"""The rule of one cohort: a site's table is always summed with the same other sites, and under the same weighting.

Otherwise the difference of two totals would be one site's own statistics. A site cannot tell whether today's table
holds the same people as an earlier one, so the rule holds for every table that it answers from with one ledger.
`approve --new-cohort` lifts it, and the new cohort then stands.
"""

from itertools import compress

from securefed.disclosure.rule import Proposal, Rule
from securefed.errors import InputError
from securefed.names import key
from securefed.protocol.policy import ALLOW_ANOTHER


class SameCohort(Rule):
    name = "one cohort"

    def objection(self, proposal: Proposal) -> InputError | None:
        for what, now in cohort_of(proposal).items():
            earlier = proposal.earlier_cohort.get(what, now)
            if earlier == now:
                continue
            if what.startswith("weighting"):
                return InputError(
                    f"this site's table was summed before under another {what}, and the two totals together could "
                    "give a site's own away; use the earlier weighting, or " + ALLOW_ANOTHER,
                    "other-weights",
                )
            return InputError(
                f"this site's table was summed before with another cohort (the {what} were {earlier}), and the two "
                "totals could be subtracted; " + ALLOW_ANOTHER,
                "other-cohort",
            )
        return None


def cohort_of(proposal: Proposal) -> dict[str, str]:
    """Return, by name, all that must stay the same from one of a site's answers to the next."""
    if proposal.rows is None:
        return {}
    coverage, sites = proposal.coverage, proposal.coverage.study.site_names
    cohort = {"sites": " + ".join(sorted(sites))}
    for name, held in zip(coverage.variables, coverage.held.T, strict=True):
        if name in proposal.rows.columns:
            cohort[f"sites of {key(name)}"] = " + ".join(sorted(compress(sites, held)))
    if proposal.weighting:
        cohort[f"weighting of {proposal.weighting[0]}"] = proposal.weighting[1]
    return cohort
