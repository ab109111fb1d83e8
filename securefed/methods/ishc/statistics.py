"""The site's side: the scatter of its scaled columns, and n times each higher unbiased cumulant (k-statistic)."""

import hashlib
from collections.abc import Iterator
from functools import cache
from typing import Annotated

import msgspec
import numpy as np

from securefed.analysis.arrays import Indices, Matrix
from securefed.analysis.cells import Extent, cell_count, cells
from securefed.analysis.coverage import Coverage
from securefed.analysis.rows import Exponents, Rows, not_allowed
from securefed.encoding import Encoding
from securefed.methods.linear import LinearStatistic

MAX_REPLICATES = 16
MAX_CELLS = 200_000


class CumulantSums(LinearStatistic):
    """The covariance and higher cumulants: `third` and `fourth` say which cells, and `replicates` is the paper's N."""

    name = "cumulants"
    # With variances of at most 1, n times a cumulant is at most about n², which fits for any 30 million rows.
    encoding = Encoding(2.0**50, 2.0**-40)
    accumulates = True

    exponents: Exponents
    third: Extent
    fourth: Extent
    replicates: Annotated[int, msgspec.Meta(ge=0, le=MAX_REPLICATES)] = 0

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        size = len(coverage.variables)
        second, third, fourth = (cell_count(size, order, "full") for order in (2, 3, 4))
        return (
            f"row counts and the covariance ({second:,} numbers); then third and fourth cumulants (up to "
            f"{third + fourth:,}), or pairwise third cumulants in replicates (up to {MAX_REPLICATES * size**2:,})"
        )

    def label(self) -> str:
        parts = [
            f"{'all' if extent == 'full' else 'pairwise'} {name} cumulants"
            for name, extent in (("third", self.third), ("fourth", self.fourth))
            if extent != "none"
        ]
        if self.replicates:
            parts.append(
                f"pairwise third cumulants {f'in {self.replicates}' if self.replicates > 1 else 'without'} replicates"
            )
        return ", ".join(["the covariance", *parts[:-1]]) + "".join(f" and {last}" for last in parts[-1:])

    def moment(self) -> tuple[int, int]:
        if self.fourth != "none":
            return 4, max(self.replicates, 1)
        return (3, max(self.replicates, 1)) if self.third != "none" or self.replicates else (2, 1)

    @property
    def extents(self) -> dict[int, Extent]:
        return {2: "full", 3: self.third, 4: self.fourth}

    def size(self) -> int:
        """Count the cumulants that are released."""
        variables = len(self.exponents)
        return self.replicates * variables**2 + sum(cell_count(variables, *pair) for pair in self.extents.items())

    def by_order(self) -> dict[int, Indices]:
        if self.size() > MAX_CELLS:
            raise not_allowed(f"they ask for more than {MAX_CELLS:,} cumulants")
        return {order: cells(len(self.exponents), order, extent) for order, extent in self.extents.items()}

    def cells(self, coverage: Coverage) -> list[Indices]:
        return [at for at in self.by_order().values() if len(at)]

    def shape(self, coverage: Coverage) -> dict[str, Matrix]:
        like: dict[str, Matrix] = {"replicates": np.zeros((self.replicates, *[len(coverage.variables)] * 2))}
        for order, at in self.by_order().items():
            like |= {f"order {order}": np.zeros(len(at)), f"rows {order}": coverage.denominators(at)[0]}
        return like

    def compute(self, rows: Rows) -> dict[str, Matrix]:
        scale, n = 2 ** rows.own(self.exponents), len(rows)
        scatter, statistic = rows.scatter / np.outer(scale, scale), self.shape(rows.coverage)
        all_sums = cache(lambda: _AllSums(rows, scale, self.fourth == "full"))
        for order, at in self.by_order().items():
            (mine, local), values = rows.locate(at), statistic[f"order {order}"]
            statistic[f"rows {order}"] = rows.denominators(at)
            if order == 2:
                # The same numbers as `Scatter`: under two weightings they would be two equations in the sites' own.
                values[mine] = scatter[*local.T] * (n / (n - 1) if rows.coverage.study.edition == 1 else 1)
            elif len(local):
                sums = all_sums().of(local) if self.extents[order] == "full" else _pair_sums(rows, scale, local)
                values[mine] = _third(sums, n) if order == 3 else _fourth(sums, scatter, local, n)
        if self.replicates:
            own = _replicates(rows, scale, scatter, self.replicates)
            statistic["replicates"][:, np.outer(rows.held, rows.held)] = own.reshape(self.replicates, -1)
        return statistic


def _third(sums: Matrix, n: int) -> Matrix:
    return sums * (n * n / ((n - 1) * (n - 2)))


def _fourth(sums: Matrix, scatter: Matrix, at: Indices, n: int) -> Matrix:
    def entry(row: int, column: int) -> Matrix:
        return scatter.take(at[:, row] * len(scatter) + at[:, column])

    pairings = entry(0, 1) * entry(2, 3) + entry(0, 2) * entry(1, 3) + entry(0, 3) * entry(1, 2)
    return np.asarray((float(n) * (n + 1) * sums - (n - 1) * pairings) * (n / ((n - 1) * (n - 2) * (n - 3))))


class _AllSums:
    """The sums of the products of any three columns, and of any four if they are wanted.

    For a ≤ b ≤ c ≤ d, the products ab multiply the columns c and the products cd. One matrix product for each b
    then gives every distinct cell once.
    """

    def __init__(self, data: Rows, scale: Matrix, with_fourth: bool) -> None:
        size = len(scale)
        # Where each b begins among the left factors, and each c among the right ones.
        self._left = left = np.cumsum(np.arange(size + 1))
        self._right = right = np.cumsum([0, *(1 + with_fourth * (size - c) for c in range(size))])
        self._total = np.zeros((left[-1], right[-1]))
        buffer = np.empty((right[-1], data.chunk_rows(right[-1])))
        for chunk in data.chunks(data.mean, scale, width=right[-1]):
            columns, factors = np.ascontiguousarray(chunk.T), buffer[:, : len(chunk)]
            factors[right[:-1]] = columns
            for c in range(size if with_fourth else 0):
                np.multiply(columns[c], columns[c:], out=factors[right[c] + 1 : right[c + 1]])
            for b in range(size):
                products = columns[: b + 1] * columns[b]
                self._total[left[b] : left[b + 1], right[b] :] += products @ factors[right[b] :].T

    def of(self, at: Indices) -> Matrix:
        a, b, c, *d = at.T
        return np.asarray(self._total[self._left[b] + a, self._right[c] + (1 + d[0] - c if d else 0)])


def _pair_sums(data: Rows, scale: Matrix, at: Indices) -> Matrix:
    """Sum the products of powers of two columns."""
    order, first, last = at.shape[1], at[:, 0], at[:, -1]
    total = np.zeros((order, len(scale), len(scale)))
    for chunk in data.chunks(data.mean, scale):
        powers = {1: chunk, 2: chunk * chunk, 3: chunk * chunk * chunk}
        for times in range(1, order):
            total[times] += powers[times].T @ powers[order - times]
    times_first = np.minimum((at == first[:, None]).sum(axis=1), order - 1)
    return np.asarray(total[times_first, first, last])


def _replicates(data: Rows, scale: Matrix, scatter: Matrix, count: int) -> Matrix:
    """Split n·cum(a, a, b) into nearly independent parts, one for each of `count` secret folds of the rows.

    A part is an equal share of the whole, plus its rows' influence on it. The influences total 0, so the parts
    add up to the whole exactly, and no fold needs a size or a mean of its own.
    """
    products, firsts = np.zeros((count, len(scale), len(scale))), np.zeros((count, len(scale)))
    sizes = np.zeros(count)
    for fold, rows in _folds(data, scale, count):
        products[fold] += (rows * rows).T @ rows
        firsts[fold] += rows.sum(axis=0)
        sizes[fold] += len(rows)
    covariance, whole = scatter / len(data), products.sum(axis=0)
    influence = products - sizes[:, None, None] * whole / len(data)
    influence -= covariance.diagonal()[:, None] * firsts[:, None, :] + 2 * covariance * firsts[:, :, None]
    return np.asarray(_third(whole, len(data)) / count + influence)


def _folds(data: Rows, scale: Matrix, count: int) -> Iterator[tuple[int, Matrix]]:
    """Deal out the rows by a hash of the table: it is secret, yet asking again releases nothing new."""
    # A study of the first edition keeps the folds that it has released, which depend on the order of the rows.
    order = np.arange(len(data)) if data.coverage.study.edition == 1 else data.by_content()
    digests = sorted(hashlib.sha256(data[name][order].tobytes()).digest() for name in data.columns)
    generator = np.random.default_rng(int.from_bytes(hashlib.sha256(b"".join(digests)).digest()))
    dealt = np.empty(len(data), np.uint8)
    dealt[order] = generator.permutation(np.resize(generator.permutation(count).astype(np.uint8), len(data)))
    for chunk in data.chunks(data.mean, scale):
        folds, dealt = dealt[: len(chunk)], dealt[len(chunk) :]
        for fold in range(count):
            yield fold, chunk[folds == fold]
