"""Works out how many holders must confirm the list of contributors when a site is missing from it.

A dishonest coordinator could show some holders one list, and other holders the same list less one site. The difference
of the two totals would be that site's input. So before holders help to open a shortened list, a quorum of them must
confirm that they were shown the same list. The quorum is large enough that only one list can ever be opened.

protocols/messages derives the two inequalities, under "Agreeing on the contributors".
"""

from dataclasses import dataclass

USUAL_COLLUSION = 0.2
"""The share of the sites that is assumed to collude, unless the study says otherwise."""


@dataclass(frozen=True)
class Agreement:
    """The quorum of a study, and how many dishonest sites that quorum withstands."""

    quorum: int
    """How many holders must confirm the list. It is 0 if no site may be absent, or there is only one holder."""
    colluders: int
    """The most sites that may side with a coordinator that deviates from the protocol."""


@dataclass(frozen=True)
class Committee:
    """The size and threshold of the group of sites that hold shares."""

    size: int
    threshold: int
    """The fewest holders whose shares together reveal anything."""

    def quorum_against(self, colluders: int) -> int:
        """Return the smallest quorum that is safe against this many colluding holders.

        Any two quorums must have an honest holder in common, so that only one shortened list is confirmed. So must a
        quorum and any `threshold` holders, so that the full list, which needs no confirmation, is not opened as well.
        """
        against_another_quorum = (self.size + colluders) // 2 + 1
        against_the_full_list = self.size + colluders - self.threshold + 1
        return max(against_another_quorum, against_the_full_list)

    def colluders_withstood_by(self, quorum: int) -> int:
        """Return the most colluders against which this quorum is safe. This inverts `quorum_against`."""
        return min(quorum, self.threshold) + quorum - self.size - 1


def most_colluders(withstood: int, min_sites: int) -> int:
    """Limit a number of colluders so that the smallest allowed sum still has two honest contributors.

    If all contributors but one collude, they can subtract their inputs from the total and learn the last one's input.
    """
    return max(min(withstood, min_sites - 2), 0)


def agree(committee: Committee, replies_needed: int, min_sites: int, required: int = 0) -> Agreement:
    """Choose the quorum for a study in which every site is a holder.

    The quorum always withstands the `required` colluders. It is raised further to withstand a fifth of the sites, or at
    least one site. But that raise stops at `min_sites`, so that `min_sites` sites can still finish a sum by themselves.
    """
    most = most_colluders(committee.threshold - 1, min_sites)
    usual = min(max(int(USUAL_COLLUSION * committee.size), 1), most)
    quorum = max(
        replies_needed,
        committee.quorum_against(min(required, most)),
        min(committee.quorum_against(usual), min_sites, committee.size),
    )
    return Agreement(quorum, min(committee.colluders_withstood_by(quorum), most))
