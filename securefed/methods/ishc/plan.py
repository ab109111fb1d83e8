"""Chooses the most informative cumulants that coverage, size and the disclosure rules allow, and sums them."""

import msgspec
import numpy as np

from securefed.analysis.arrays import Matrix
from securefed.analysis.cells import Extent, symmetric
from securefed.analysis.session import Session
from securefed.federation.layout import layout_of, size_of
from securefed.methods.covariance import Covariance
from securefed.methods.ishc import statistics as statistic
from securefed.methods.ishc.cumulants import Cumulants, Pairs, Tensor, assemble
from securefed.methods.ishc.statistics import MAX_CELLS, Params

_LADDER: tuple[tuple[Extent, Extent], ...] = (
    ("full", "full"),
    ("full", "pairs"),
    ("full", "none"),
    ("pairs", "pairs"),
    ("pairs", "none"),
)
FEWEST_REPLICATES = 6  # with fewer, no sign-flip test can reach the 5% level
_ROWS_PER_REPLICATE = 25


class _Sums:
    """The summed statistic, divided by the rows behind each cell: Eq. 11, with a denominator for each."""

    def __init__(self, session: Session, params: Params) -> None:
        self._session, self._params, self._cells = session, params, params.cells()
        like = _like(session, params)
        self._totals = session.sum(statistic.NAME, like, msgspec.to_builtins(params), describe(params)).value

    def covariance(self) -> Covariance:
        freedom = self._rows(2) - self._session.coverage.contributors(self._cells[2])
        return Covariance.checked(self._session, self._matrix(self._values(2)), self._matrix(freedom))

    def cumulant(self, order: int) -> Tensor | Pairs:
        size = len(self._session.variables)
        return assemble(size, self._cells[order], self._values(order), self._params.extents[order])

    def replicates(self) -> Matrix:
        return np.asarray(self._totals["replicates"] * self._params.replicates / self._matrix(self._rows(2)))

    def _rows(self, order: int) -> Matrix:
        return np.asarray(self._totals[f"rows {order}"][self._session.denominators(self._cells[order])[1]])

    def _values(self, order: int) -> Matrix:
        return np.asarray(self._totals[f"order {order}"] / self._rows(order))

    def _matrix(self, values: Matrix) -> Matrix:
        return symmetric(len(self._session.variables), self._cells[2], values)


def sum_tensors(session: Session) -> Cumulants:
    params = _first_allowed(session, [Params(session.exponents, third, fourth) for third, fourth in _LADDER])
    sums = _Sums(session, params)
    return Cumulants(sums.covariance(), sums.cumulant(3), None if params.fourth == "none" else sums.cumulant(4))


def sum_replicates(session: Session, wanted: int) -> tuple[Covariance, Matrix]:
    """Return the covariance of the scaled columns, and replicates of the paper's matrix in the columns' own units."""
    counts = [*range(wanted, FEWEST_REPLICATES - 1, -1), 1]
    ladder = [Params(session.exponents, "none", "none", count) for count in counts]
    sums = _Sums(session, _first_allowed(session, ladder))
    return sums.covariance(), sums.replicates() * np.outer(session.scale**2, session.scale)


def describe(params: Params) -> str:
    parts = [
        f"{'all' if extent == 'full' else 'pairwise'} {name} cumulants"
        for name, extent in (("third", params.third), ("fourth", params.fourth))
        if extent != "none"
    ]
    if params.replicates:
        parts.append(
            f"pairwise third cumulants {f'in {params.replicates}' if params.replicates > 1 else 'without'} replicates"
        )
    return ", ".join(["the covariance", *parts[:-1]]) + f" and {parts[-1]}"


def _first_allowed(session: Session, ladder: list[Params]) -> Params:
    """The last step is taken regardless: if it is too much as well, the session refuses it."""
    obstacles: dict[str, None] = {}
    for params in ladder:
        if params is ladder[-1] or not (obstacle := _obstacle(session, params)):
            break
        obstacles[obstacle] = None
    if obstacles:
        session.notes.append(f"Stepped down to {describe(params)}, because {' and '.join(obstacles)}.")
    return params


def _obstacle(session: Session, params: Params) -> str | None:
    if params.size() > MAX_CELLS:
        return f"more would pass the limit of {MAX_CELLS:,} cumulants"
    if params.replicates * _ROWS_PER_REPLICATE > session.column_rows.min():
        return f"a replicate needs {_ROWS_PER_REPLICATE} rows"
    least = session.study.min_contributors
    if any((session.coverage.contributors(at) < least).any() for at in params.cells().values()):
        return f"some three or four columns are held together by fewer than min_contributors={least} sites"
    if not session.may_release(size_of(layout_of(_like(session, params)))):
        return "more would break the rule of released numbers (max_release_ratio)"
    return None


def _like(session: Session, params: Params) -> dict[str, Matrix]:
    like: dict[str, Matrix] = {
        "replicates": np.zeros((params.replicates, len(session.variables), len(session.variables)))
    }
    for order, at in params.cells().items():
        like |= {f"order {order}": np.zeros(len(at)), f"rows {order}": session.denominators(at)[0]}
    return like
