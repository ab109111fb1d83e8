"""The rule on whose total may be released. The coordinator and every holder apply it."""

from collections.abc import Sequence

from securefed.errors import CohortError, quoted
from securefed.federation.study import Study


def check_cohort(study: Study, contributors: Sequence[str], earlier: Sequence[str] | None) -> None:
    """Refuse too few contributors, or other ones than `earlier` sums of the run had."""
    if len(contributors) < study.min_sites:
        missing = [site for site in study.site_names if site not in contributors]
        raise CohortError(
            f"too few sites: no input from {quoted(missing)}, and {study.min_sites} of {len(study.sites)} must "
            "contribute; ask again with every site's input, or lower min_sites"
        )
    if earlier is not None and (changed := set(earlier) ^ set(contributors)):
        raise CohortError(
            f"the contributors differ from those of this run's earlier sums by {quoted(sorted(changed))}, and the "
            "difference of two totals could give an input away; use the same sites, or start with new_run()"
        )
