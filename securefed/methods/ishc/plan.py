"""Chooses the most informative cumulants that coverage, size and the disclosure rules allow, and sums them."""

from functools import reduce
from typing import TypeVar

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.methods.ishc import entropy_method
from securefed.methods.ishc.cumulants import Cumulants, Pairs, Tensor, assemble
from securefed.methods.ishc.entropy_method import Entropies
from securefed.methods.ishc.statistics import MAX_CELLS, AdjustedCumulants, CumulantSums
from securefed.methods.linear.combinations import Nodes
from securefed.methods.linear.covariance import Covariance
from securefed.option_text import option, setting
from securefed.tables.cell_contributors import has_enough_holders
from securefed.tables.tensor_cells import Extent, symmetric

_Asked = TypeVar("_Asked", CumulantSums, AdjustedCumulants)

_LADDER: tuple[tuple[Extent, Extent], ...] = (
    ("full", "full"),
    ("full", "pairs"),
    ("full", "none"),
    ("pairs", "pairs"),
    ("pairs", "none"),
)
FEWEST_REPLICATES = 6  # with fewer, no sign-flip test can reach the 5% level
_ROWS_PER_REPLICATE = 25
_STEPS_DOWN_FOR = {
    "extreme-value": "more would break the rule of extreme values (" + setting("max_row_share") + ")",
    "few-varying": "some three or four columns may all vary at fewer sites than " + setting("min_contributors"),
}


class _Sums:
    """The summed statistic, divided by the rows behind each cell: Eq. 11, with a denominator for each."""

    def __init__(self, session: Session, asked: CumulantSums) -> None:
        self._session, self._asked, self._cells = session, asked, asked.by_order()
        self._totals = session.sum(asked).value

    def covariance(self) -> Covariance:
        freedom = self._rows(2) - self._session.contributors(self._cells[2])
        values = self._totals["order 2"] / freedom
        return Covariance.checked(self._session, self._matrix(values), self._matrix(freedom))

    def cumulant(self, order: int) -> Tensor | Pairs:
        size = len(self._session.variables)
        return assemble(size, self._cells[order], self._values(order), self._asked.extents[order])

    def replicates(self) -> Matrix:
        return np.asarray(self._totals["replicates"] * self._asked.replicates / self._matrix(self._rows(2)))

    def _rows(self, order: int) -> Matrix:
        return np.asarray(self._totals[f"rows {order}"][self._session.coverage.denominators(self._cells[order])[1]])

    def _values(self, order: int) -> Matrix:
        return np.asarray(self._totals[f"order {order}"] / self._rows(order))

    def _matrix(self, values: Matrix) -> Matrix:
        return symmetric(len(self._session.variables), self._cells[2], values)


def sum_tensors(session: Session, adjusted: Nodes | None = None, spare: int = 0) -> Cumulants | None:
    """Sum the cumulants of the columns, or of `adjusted`. Return None to step down to the entropy method.

    Args:
        spare: The numbers that the fit check will release, which matter more than the mixed fourth cumulants.
    """
    if adjusted is None:
        ladder = [CumulantSums(session.scales.exponents, *extents) for extents in _LADDER]
        if _prefers_entropy(session, ladder[0], len(session.variables), covariance_alone(session)):
            return None
        sums = _Sums(session, asked := _first_allowed(session, ladder, spare))
        return Cumulants(sums.covariance(), sums.cumulant(3), None if asked.fourth == "none" else sums.cumulant(4))
    size, weights = len(adjusted.names), adjusted.basis.tolist()
    steps = [AdjustedCumulants(weights, *extents) for extents in _LADDER]
    if _prefers_entropy(session, steps[0], size, None):
        return None
    totals = session.sum(step := _first_allowed(session, steps, spare)).value
    third, *fourth = (
        assemble(size, at, totals[f"order {order}"] / session.rows, step.extents[order])
        for order, at in step.by_order().items()
    )
    return Cumulants(adjusted.covariance, third, fourth[0] if fourth else None)


def covariance_alone(session: Session) -> CumulantSums:
    return CumulantSums(session.scales.exponents, "none", "none", whole_sites=True)


def sum_covariance(session: Session) -> Covariance:
    """Of the sites that hold every column."""
    return _Sums(session, covariance_alone(session)).covariance()


def sum_replicates(session: Session, wanted: int) -> tuple[Covariance, Matrix]:
    """Return the covariance of the scaled columns, and replicates of the paper's matrix in the columns' own units."""
    counts = [*range(wanted, FEWEST_REPLICATES - 1, -1), 1]
    ladder = [CumulantSums(session.scales.exponents, "none", "none", count) for count in counts]
    sums = _Sums(session, _first_allowed(session, ladder))
    return sums.covariance(), sums.replicates() * np.outer(session.scales.scale**2, session.scales.scale)


def dominated_third(session: Session) -> Flags:
    """Mark the columns in which an extreme row forbids third cumulants, and with them the fit check."""
    return session.dominated(CumulantSums(session.scales.exponents, "pairs", "none"))


def _prefers_entropy(session: Session, richest: _Asked, nodes: int, covariance: CumulantSums | None) -> bool:
    """Where an extreme row forbids fourth cumulants it also misleads third ones, but sways entropies far less."""
    extreme, held = session.dominated(richest), session.coverage.held
    if not (extreme.any() and session.allows(Entropies) and held[held.any(axis=1)].all()):
        return False
    if entropy_method.obstacle(session, nodes, covariance):
        return False
    session.notes.append("Stepped down to the entropy method, because " + _STEPS_DOWN_FOR["extreme-value"] + ".")
    if covariance is None or not session.objection(covariance):
        warn_of_extremes(session, extreme, "the covariance and entropies")
    return True


def warn_of_extremes(session: Session, extreme: Flags, released: str) -> None:
    session.warnings.append(
        f"one person is so far from the rest in {session.coverage.names(extreme)} that only {released} could be "
        "released, and that row weighs heavily on the result too; check the value, or take logarithms"
    )


def _first_allowed(session: Session, ladder: list[_Asked], spare: int = 0) -> _Asked:
    """The last step is taken regardless: if it is too much as well, the session refuses it."""
    obstacles: dict[str, None] = {}
    for asked in ladder:
        if asked is ladder[-1] or not (obstacle := _obstacle(session, asked, spare)):
            break
        obstacles[obstacle] = None
    if obstacles:
        session.notes.append(
            f"Stepped down to {asked.label()}, because " + reduce(lambda a, b: a + " and " + b, obstacles) + "."
        )
    extreme = np.any([session.dominated(richer) for richer in ladder[: ladder.index(asked)]], axis=0)
    if extreme.any() and not session.objection(asked):
        warn_of_extremes(session, extreme, asked.label())
    return asked


def _obstacle(session: Session, asked: _Asked, spare: int) -> str | None:
    if asked.size() > MAX_CELLS:
        return f"more would pass the limit of {MAX_CELLS:,} cumulants"
    if asked.replicates * _ROWS_PER_REPLICATE > session.scales.column_rows.min():
        return f"a replicate needs {_ROWS_PER_REPLICATE} rows"
    study, coverage = session.study, session.coverage
    if not all(has_enough_holders(study, coverage.contributors(at)) for at in asked.cells(coverage)):
        return (
            "some three or four columns are held together by fewer than "
            + option("min_contributors", study.min_contributors)
            + " sites"
        )
    if not session.may_release(asked, spare * (asked.fourth == "full")):
        return "more would break the rule of released numbers (" + setting("max_release_ratio") + ")"
    objection = session.objection(asked)
    return _STEPS_DOWN_FOR.get(objection.code) if objection else None
