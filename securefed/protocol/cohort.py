"""Checks of a sum's cohort: the sites that contribute to it.

No site knows the cohort when it uploads. So the coordinator applies these checks when the uploads are in, and each
holder applies them again before it helps to open the total.
"""

from collections.abc import Collection, Sequence

from securefed.errors import CohortError, quoted
from securefed.protocol.study import BaseStudy


def check_cohort(study: BaseStudy, contributors: Sequence[str], earlier: Sequence[str] | None) -> None:
    """Refuse too few contributors, or contributors that differ from `earlier`, those of the run's earlier sums."""
    if len(contributors) < study.min_sites:
        missing = [site for site in study.site_names if site not in contributors]
        raise CohortError(
            f"too few sites: no input from {quoted(missing)}, and {study.min_sites} of {len(study.sites)} must "
            "contribute; ask again with every site's input, or lower min_sites"
        )
    if earlier is not None and (changed := set(earlier) ^ set(contributors)):
        raise CohortError(
            f"the contributors differ from those of this run's earlier sums by {quoted(sorted(changed))}, so "
            "subtracting one total from another could show a site's input; use the same sites, or call new_run() once "
            "the inputs have changed"
        )


def check_examples(study: BaseStudy, contributors: Sequence[str], idle: Collection[str]) -> None:
    """Refuse to average models if too few contributors trained on any examples. The `idle` sites had none."""
    with_examples = len(contributors) - len(idle)
    if idle and with_examples < study.min_contributors:
        raise CohortError(
            f"only {with_examples} of the sites that answered have examples, and min_contributors is "
            f"{study.min_contributors}, so the mean would show their own models; nothing is released"
        )
