"""The rule of one cohort: a site's table is always summed with the same other sites, and under the same weighting.

The attack. Ask for a total over sites A, B, C and D, and then over A, B and C. The difference is site D's own
statistics. Two totals that weight the same sites differently are likewise two equations in the sites' statistics.

The check. A site's ledger remembers which sites it was summed with, overall and for each column, and under which
weighting. The site refuses any change. It cannot tell whether today's table holds the same people as an earlier one,
so the rule covers every table that it answers from with one ledger.

What it does not stop. `approve --new-cohort` allows a change, and the new cohort then stands. A site that starts a
new ledger, or restores an old one, forgets its cohort.
"""

from itertools import compress

from securefed.disclosure.rule import Proposal, Rule
from securefed.errors import InputError
from securefed.names import key
from securefed.protocol.policy import ALLOW_ANOTHER


class SameCohort(Rule):
    """Refuses a sum over other sites, or under another weighting, than before. Only a site can check this."""

    name = title = "one cohort"
    code = "other-cohort"

    def objection(self, proposal: Proposal) -> InputError | None:
        for aspect, now in cohort_of(proposal).items():
            earlier = proposal.earlier_cohort.get(aspect, now)
            if earlier == now:
                continue
            if aspect.startswith("weighting"):
                refusal = self.refusal(
                    f"this site's table was summed before under another {aspect}, and the two totals together could "
                    "give away one site's statistics; use the earlier weighting, or " + ALLOW_ANOTHER
                )
                refusal.code = "other-weights"
                return refusal
            return self.refusal(
                f"this site's table was summed before with another cohort (the {aspect} were {earlier}), and "
                "subtracting the two totals could give away one site's statistics; " + ALLOW_ANOTHER
            )
        return None


def cohort_of(proposal: Proposal) -> dict[str, str]:
    """Return all that must stay the same from one of a site's answers to the next, such as {"sites": "a + b + c"}.

    Ledgers store the result, so its keys and values must not be reworded.
    """
    if proposal.rows is None:
        return {}
    coverage = proposal.coverage
    sites = coverage.study.site_names
    cohort = {"sites": " + ".join(sorted(sites))}
    for name, is_held in zip(coverage.variables, coverage.held.T.tolist(), strict=True):
        if name in proposal.rows.columns:
            for source in coverage.sources_of(name):
                cohort[f"sites of {key(source)}"] = " + ".join(sorted(compress(sites, is_held)))
    if proposal.weighting:
        statistic, weighting = proposal.weighting
        cohort[f"weighting of {statistic}"] = weighting
    return cohort
