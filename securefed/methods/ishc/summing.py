"""Chooses the most informative cumulants that the sites' columns and the disclosure rules allow, and sums them."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.methods.ishc import entropy_method, wording
from securefed.methods.ishc.cumulants import Cumulants, Pairs, Tensor, assemble
from securefed.methods.ishc.entropy_method import Entropies
from securefed.methods.ishc.statistics import MAX_CELLS, AdjustedCumulants, CumulantSums
from securefed.methods.linear.combinations import Nodes
from securefed.methods.linear.covariance import Covariance
from securefed.option_text import option, setting
from securefed.results.remarks import Remark
from securefed.tables.tensor_cells import Extent, symmetric

_Asked = TypeVar("_Asked", CumulantSums, AdjustedCumulants)

EXTENTS: tuple[tuple[Extent, Extent], ...] = (
    ("full", "full"),
    ("full", "pairs"),
    ("full", "none"),
    ("pairs", "pairs"),
    ("pairs", "none"),
)
"""Which third and which fourth cumulants to sum, from the most informative choice to the least."""
FEWEST_REPLICATES = 6  # with fewer, no sign-flip test can reach the 5% level
_ROWS_PER_REPLICATE = 25
_REASON_FOR_OBJECTION = {
    "extreme-value": "more would break the rule of extreme values (" + setting("max_row_share") + ")",
    "few-varying": "some three or four columns may all vary at fewer sites than " + setting("min_contributors"),
}


@dataclass(frozen=True, eq=False)
class Replicates:
    """What the paper's methods need."""

    covariance: Covariance
    """The covariance of the scaled columns."""
    matrices: Matrix
    """Replicates of the paper's cumulant matrix, in the columns' own units."""


class _Totals:
    """The totals of `CumulantSums`. Each is divided by the rows of the sites that hold its columns (Eq. 11)."""

    def __init__(self, session: Session, asked: CumulantSums) -> None:
        self._profile, self._asked, self._cells = session.profile, asked, asked.by_order()
        self._totals = session.sum(asked).value

    def covariance(self) -> Covariance:
        freedom = self._rows(2) - self._profile.contributors(self._cells[2])
        values = self._totals["order 2"] / freedom
        return Covariance.checked(self._profile, self._matrix(values), self._matrix(freedom))

    def cumulant(self, order: int) -> Tensor | Pairs:
        values = self._totals[f"order {order}"] / self._rows(order)
        return assemble(len(self._profile.variables), self._cells[order], values, self._asked.extents[order])

    def replicates(self) -> Matrix:
        return np.asarray(self._totals["replicates"] * self._asked.replicates / self._matrix(self._rows(2)))

    def _rows(self, order: int) -> Matrix:
        _, group = self._profile.coverage.denominators(self._cells[order])
        return np.asarray(self._totals[f"rows {order}"][group])

    def _matrix(self, values: Matrix) -> Matrix:
        return symmetric(len(self._profile.variables), self._cells[2], values)


def sum_tensors(
    session: Session, adjusted: Nodes | None = None, spare: int = 0
) -> tuple[Cumulants | None, list[Remark]]:
    """Sum third and fourth cumulants, or return None if the entropy method should be used in their place.

    Args:
        adjusted: The nodes, if categories are held fixed. Their covariance is then known already.
        spare: How many numbers to keep in reserve for the fit check, which matters more than all fourth cumulants do.
    """
    if adjusted is not None:
        return _sum_adjusted(session, adjusted, spare)
    choices = [CumulantSums(session.profile.scales.exponents, *extents) for extents in EXTENTS]
    remarks = _reasons_for_entropy(session, choices[0], len(session.variables), covariance_alone(session))
    if remarks:
        return None, remarks
    asked, remarks = _first_allowed(session, choices, spare)
    totals = _Totals(session, asked)
    fourth = None if asked.fourth == "none" else totals.cumulant(4)
    return Cumulants(totals.covariance(), totals.cumulant(3), fourth), remarks


def _sum_adjusted(session: Session, nodes: Nodes, spare: int) -> tuple[Cumulants | None, list[Remark]]:
    size = len(nodes.names)
    choices = [AdjustedCumulants(nodes.basis.tolist(), *extents) for extents in EXTENTS]
    remarks = _reasons_for_entropy(session, choices[0], size, covariance=None)
    if remarks:
        return None, remarks
    asked, remarks = _first_allowed(session, choices, spare)
    totals = session.sum(asked).value
    by_order = {
        order: assemble(size, at, totals[f"order {order}"] / session.profile.rows, asked.extents[order])
        for order, at in asked.by_order().items()
    }
    return Cumulants(nodes.covariance, by_order[3], by_order.get(4)), remarks


def covariance_alone(session: Session) -> CumulantSums:
    """Return the statistic for the covariance at the sites that hold every column, without higher cumulants."""
    return CumulantSums(session.profile.scales.exponents, "none", "none", whole_sites=True)


def sum_covariance(session: Session) -> Covariance:
    return _Totals(session, covariance_alone(session)).covariance()


def sum_replicates(session: Session, wanted: int) -> tuple[Replicates, list[Remark]]:
    """Sum as many replicates as are allowed, up to the wanted number. The last resort is the matrix without any."""
    scales = session.profile.scales
    counts = [*range(wanted, FEWEST_REPLICATES - 1, -1), 1]
    asked, remarks = _first_allowed(
        session, [CumulantSums(scales.exponents, "none", "none", count) for count in counts]
    )
    totals = _Totals(session, asked)
    return Replicates(totals.covariance(), totals.replicates() * np.outer(scales.scale**2, scales.scale)), remarks


def dominated_third(session: Session) -> Flags:
    """Mark the columns in which one person is so extreme that the rules refuse third cumulants and the fit check."""
    return session.dominated(CumulantSums(session.profile.scales.exponents, "pairs", "none"))


def _reasons_for_entropy(
    session: Session, richest: _Asked, nodes: int, covariance: CumulantSums | None
) -> list[Remark]:
    """Say why the entropy method is the better choice, or return nothing if it is not.

    An extreme row that forbids fourth cumulants also distorts third cumulants, but it sways entropies far less.
    """
    extreme, coverage = session.dominated(richest), session.coverage
    all_sites_are_whole = coverage.held[coverage.takes_part].all()
    if not (extreme.any() and session.allows(Entropies) and all_sites_are_whole):
        return []
    if entropy_method.obstacle(session, nodes, covariance):
        return []
    return [
        wording.stepped_down("the entropy method", [_REASON_FOR_OBJECTION["extreme-value"]]),
        wording.extreme_row(session.coverage.names(extreme), "the covariance and entropies"),
    ]


def _first_allowed(session: Session, choices: list[_Asked], spare: int = 0) -> tuple[_Asked, list[Remark]]:
    """Return the first choice that has no obstacle, and say why the earlier ones were passed over.

    The last choice is taken in any case. If the rules forbid it too, summing it raises their own error.
    """
    chosen, reasons = choices[-1], []
    extreme = np.zeros(len(session.variables), bool)
    for choice in choices[:-1]:
        obstacle = _obstacle(session, choice, spare)
        if obstacle is None:
            chosen = choice
            break
        extreme |= session.dominated(choice)
        if obstacle not in reasons:
            reasons.append(obstacle)
    remarks = []
    if reasons:
        remarks.append(wording.stepped_down(chosen.label(), reasons))
    if extreme.any():
        remarks.append(wording.extreme_row(session.coverage.names(extreme), chosen.label()))
    return chosen, remarks


def _obstacle(session: Session, asked: _Asked, spare: int) -> str | None:
    if asked.size() > MAX_CELLS:
        return f"more would pass the limit of {MAX_CELLS:,} cumulants"
    if asked.replicates * _ROWS_PER_REPLICATE > session.profile.scales.column_rows.min():
        return f"a replicate needs {_ROWS_PER_REPLICATE} rows"
    least, coverage = session.study.min_contributors, session.coverage
    if any((coverage.contributors(at) < least).any() for at in asked.cells(coverage)):
        return (
            "some three or four columns are held together by fewer than " + option("min_contributors", least) + " sites"
        )
    if not session.may_release(asked, more=spare if asked.fourth == "full" else 0):
        return "more would break the rule of released numbers (" + setting("max_release_ratio") + ")"
    objection = session.objection(asked)
    return _REASON_FOR_OBJECTION.get(objection.code) if objection else None
