"""Says what each edge's direction rests on, and warns of those that the data do not settle."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.errors import quoted
from securefed.methods.graphs import pdag
from securefed.methods.ishc.conditioning import Roles
from securefed.methods.ishc.review import Review
from securefed.option_text import Advice, option
from securefed.results.sections import Direction, FitCheck

SURE = 0.95
_NEARLY_COMPLETE, _FEWEST_FOR_THAT = 0.7, 6
_TIERS = Advice("tiers in knowledge=", "--tier")


class Judgement(NamedTuple):
    direction: Direction
    certainty: float | None = None


Judgements = Mapping[tuple[str, str], Judgement]


def judge(session: Session, roles: Roles, edges: Flags, review: Review, gaussian: Flags) -> Judgements:
    """Take all the variables' edges [cause, effect], and the nodes whose noise a warning has called too Gaussian."""
    names, nodes = session.variables, pdag.members(~roles.is_category)
    among = np.ix_(nodes, nodes)
    certainty, steepness = np.full(edges.shape, np.nan), np.zeros(edges.shape)
    is_misfit, is_gaussian = np.zeros((2, len(names)), bool)
    certainty[among], steepness[among] = review.certainty, review.steepness
    is_misfit[nodes], is_gaussian[nodes] = review.is_misfit, gaussian
    is_open, misfit = (own[:, None] | own for own in (np.array([*map(session.is_discrete, names)]), is_misfit))
    # Without the check, all that shows is a slope so steep that its reverse is within three standard errors.
    suspect = np.outer(is_gaussian, is_gaussian) | np.isnan(certainty) & (abs(steepness) > math.sqrt(session.rows) / 3)
    known = np.where(edges & ~is_open & ~misfit, np.nan_to_num(certainty), 0)
    along_paths = _along_paths(np.where(roles.stated & (edges | roles.constraints.precedes), 1, known))
    judged, weak, contrary = {}, list[str](), list[str]()
    for edge in pdag.pairs(edges):
        sure = None if math.isnan(certainty[edge]) else float(along_paths[edge])
        if roles.stated[edge]:
            judgement = Judgement("stated")
        elif is_open[edge] or misfit[edge]:
            judgement = Judgement("open" if is_open[edge] else "misfit")
        elif suspect[edge] or (sure is not None and sure < SURE):
            judgement = Judgement("weak", sure if sure is not None and sure < SURE else None)
            if not is_gaussian[list(edge)].all():
                is_contrary = sure is not None and sure < 1 - SURE
                (contrary if is_contrary else weak).append(f"{names[edge[0]]} → {names[edge[1]]}")
        else:
            judgement = Judgement("unchecked" if sure is None else "found", sure)
        judged[names[edge[0]], names[edge[1]]] = judgement
    if weak:
        session.warnings.append(
            f"the data hardly tell the direction of {quoted(weak, 8)}: the noise is near Gaussian, or the relation is "
            "faint or nearly exact; add rows, or " + _TIERS
        )
    if contrary:
        session.warnings.append(
            f"the search found {quoted(contrary, 8)}, but the check favours the reverse; trust neither, or give "
            + _TIERS
        )
    name_discrete(session, roles, judged)
    return judged


def say_if_nearly_complete(session: Session, edges: Flags, fit: FitCheck) -> None:
    """Take the edges among the variables that are not held fixed."""
    count, pairs = int(edges.sum()), math.comb(len(edges), 2)
    if len(edges) >= _FEWEST_FOR_THAT and count >= _NEARLY_COMPLETE * pairs:
        said = f"graph is nearly complete, with {count} of {pairs} possible edges, and so tells little"
        if fit.passed is False:
            session.warnings.append(f"the {said}; a model that does not fit adds edges")
        else:
            session.notes.append(f"The {said}.")


def unplaced(session: Session, judged: Judgements) -> list[str]:
    ends = {name for edge, judgement in judged.items() if judgement.direction == "open" for name in edge}
    return [name for name in session.variables if name in ends and session.is_discrete(name)]


def _along_paths(certainty: Matrix) -> Matrix:
    """An edge is as sure as any path beside it, since its reverse would close a cycle. A path is its weakest edge."""
    for through in range(len(certainty)):
        certainty = np.maximum(certainty, np.minimum.outer(certainty[:, through], certainty[through]))
    return certainty


def name_discrete(session: Session, roles: Roles, judged: Judgements) -> None:
    unsettled = unplaced(session, judged)
    discrete = [name for name in session.variables if session.is_discrete(name)]
    is_category = dict(zip(session.variables, roles.is_category, strict=True))
    if flags := [name for name in unsettled if not is_category[name]]:
        session.warnings.append(
            f"a column that is binary, has few values or is heaped on one is outside the model: the data cannot direct "
            f"the edges at {quoted(flags)}, and a wrong place for one can mislead the rest. If it comes first, "
            "name it in " + option("given") + "; if it is an outcome, put all other columns before it with " + _TIERS
        )
    if categories := [name for name in unsettled if is_category[name]]:
        session.warnings.append(
            f"a category is outside the model: the data cannot direct the edges at {quoted(categories)}, "
            "and it was held fixed as if it came first. If so, name it in " + option("given") + "; if not, leave it out"
        )
    if rest := [name for name in discrete if name not in unsettled]:
        session.notes.append(
            f"Discrete columns are outside the model, so no direction at {quoted(rest)} is from the data."
        )
