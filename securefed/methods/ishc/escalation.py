"""`method="auto"`: goes on to a later stage while the graph is in doubt, and decides which stage answers.

A later stage answers only if its own fit check passes. On data that no stage fits, the later stages' graphs were no
better than the first, and often worse. So the first graph then stands, with its warnings.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from securefed.errors import InputError, RefusalError
from securefed.methods.fit_check import asking
from securefed.methods.ishc import later_stages, wording
from securefed.methods.ishc.concluding import Answer
from securefed.methods.ishc.conditioning import Roles
from securefed.methods.ishc.directions import JudgedGraph
from securefed.methods.ishc.later_stages import CURVED, RESISTANT, NotAllowedError
from securefed.methods.ishc.result import Stage
from securefed.results.remarks import Remark, counted

_FAINT = 3
"""An edge is faint if its z² is under this many times what BIC asks for. Most wide graphs have such an edge."""


def escalate(first: Answer, roles: Roles, may_trim: bool) -> Answer:
    """Return the answer that stands, with the record of the stages."""
    stages = [(first.found.method, _outcome(first.found))]
    if not _is_in_doubt(first, may_trim):
        return _with_stages(first, stages)

    # A first graph that fits leaves no reason to look for curves.
    remaining: dict[str, Callable[[Answer, Roles, bool], Answer]] = {RESISTANT: later_stages.resistant}
    if not first.found.fit.passed:
        remaining[CURVED] = later_stages.curved
    best = latest = first
    caveats: list[Remark] = []
    for method, run in remaining.items():
        try:
            latest = run(latest, roles, may_trim)
        except (NotAllowedError, InputError, RefusalError) as error:
            stages.append((method, "could not run, since " + _reason(error)))
            break
        caveats += wording.about_outliers_in_totals(latest.session.profile)
        if first.found.fit.passed and np.array_equal(latest.found.graph.edges, first.found.graph.edges):
            stages.append((method, "found the same graph"))
            break
        stages.append((method, _outcome(latest.found)))
        if latest.found.fit.passed:
            best = latest
        if latest.found.fit.passed is not False:
            break
    remarks = [wording.about_stages(stages, best.found.method), *best.remarks, *caveats]
    return _with_stages(replace(best, remarks=remarks), stages)


def _is_in_doubt(first: Answer, may_trim: bool) -> bool:
    """Say whether a later stage might do better. None can direct a faint or open edge, or reconcile the sites."""
    fit = first.found.fit
    if fit.passed is None:
        return may_trim and fit.reason == asking.EXTREME_ROW
    graph, profile = first.found.graph, first.session.profile
    for (cause, effect), judgement in first.found.judgements.items():
        at = profile.variables.index(effect), profile.variables.index(cause)
        is_faint = graph.weights[at] ** 2 < _FAINT * math.log(profile.rows) * graph.std_errors[at] ** 2
        if judgement.direction == "misfit" or (judgement.direction == "weak" and not is_faint):
            return True
    return any(pair not in fit.disagreeing for pair in fit.pairs)


def _outcome(found: JudgedGraph) -> str:
    if found.fit.passed is None:
        return f"was not checked, since {found.fit.reason}"
    if not found.fit.passed:
        return f"failed the fit check on {counted(len(found.fit.pairs), 'pair')}"
    weak = sum(judgement.direction == "weak" for judgement in found.judgements.values())
    if weak:
        return f"passed the fit check, with {counted(weak, 'weak direction')}"
    return "passed the fit check"


def _reason(error: NotAllowedError | InputError | RefusalError) -> str:
    """Put an obstacle into words. An error's advice is left out, since the result can do without the stage."""
    if isinstance(error, NotAllowedError):
        reason: str = error.args[0]
        return reason
    return asking.REASON_FOR_REFUSAL.get(error.code, f"a sum was refused ({str(error).partition(';')[0]})")


def _with_stages(answer: Answer, stages: list[tuple[str, str]]) -> Answer:
    recorded = [Stage(method, str(outcome)) for method, outcome in stages]
    return replace(answer, found=replace(answer.found, stages=recorded))
