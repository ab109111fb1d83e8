"""When a disclosure rule refuses a sum, and when it only warns. The coordinator and the sites both ask here."""

from securefed.disclosure.rule import Rule
from securefed.tables.coverage import Coverage
from securefed.tables.study import Study


def guards_totals(study: Study, in_one_process: bool) -> bool:
    """Say whether the totals must be kept from showing a patient.

    Between parties they always must. In one process the caller holds every table, so exact totals show nothing new. A
    caller who asks for blurring there gets all the refusals of a deployment.
    """
    return study.is_blurred or not in_one_process


def is_enforced(rule: type[Rule], study: Study, in_one_process: bool) -> bool:
    """Say whether a sum is refused if it breaks this rule. Where totals need no guarding, most rules only warn."""
    return rule.is_always_enforced or guards_totals(study, in_one_process)


def checks_groups(coverage: Coverage, in_one_process: bool) -> bool:
    """Say whether an analysis must open with the check of `chosen_groups.py`."""
    return coverage.has_expressions and guards_totals(coverage.study, in_one_process)
