"""When a disclosure rule refuses a sum, and when it only warns. The coordinator and the sites both ask here."""

from securefed.disclosure.rule import Rule
from securefed.tables.study import Study


def is_enforced(rule: type[Rule], study: Study, in_one_process: bool) -> bool:
    """Say whether a sum is refused if it breaks this rule.

    Between parties it always is. In one process the caller holds every table, so exact totals show nothing new, and
    most rules only warn. A caller who asks for blurring there gets all the refusals of a deployment.
    """
    return rule.is_always_enforced or study.is_blurred or not in_one_process
