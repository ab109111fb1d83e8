"""What a site sends for FedISHC: the sums of products of its scaled columns, and its rows times its cumulants."""

import hashlib
from collections.abc import Iterator
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Indices, Matrix
from securefed.methods.ishc.power_sums import PowerSums, third
from securefed.methods.linear.combinations import Combined
from securefed.methods.linear.statistic import LinearStatistic
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Exponents, Rows, not_allowed
from securefed.tables.tensor_cells import Extent, cell_count, cells

MAX_REPLICATES = 16
MAX_CELLS = 200_000


class CumulantSums(LinearStatistic):
    """The covariance and higher cumulants of the scaled columns, each about the site's own means."""

    name = "cumulants"
    # With variances of at most 1, n times a cumulant is at most about n², which fits for any 30 million rows.
    encoding = Encoding(2.0**50, 2.0**-40)
    accumulates = True
    sums_cumulants = True

    exponents: Exponents
    third: Extent
    fourth: Extent
    """Which cumulants of that order to send: all of them, those of at most two variables, or none."""
    replicates: Annotated[int, msgspec.Meta(ge=0, le=MAX_REPLICATES)] = 0
    """For the paper's methods: send the pairwise third cumulants separately for this many parts of the rows."""
    whole_sites: bool = False
    """Leave out the sites that lack a column."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        size = len(coverage.variables)
        second, third, fourth = (cell_count(size, order, "full") for order in (2, 3, 4))
        return (
            f"row counts and the covariance ({second:,} numbers); then third and fourth cumulants (up to "
            f"{third + fourth:,}), or pairwise third cumulants in replicates (up to {MAX_REPLICATES * size**2:,})"
        )

    def takes_partial_sites(self) -> bool:
        return not self.whole_sites

    def label(self) -> str:
        parts = ["the covariance", *_higher(self.third, self.fourth)]
        if self.replicates > 1:
            parts.append(f"pairwise third cumulants in {self.replicates} replicates")
        elif self.replicates:
            parts.append("pairwise third cumulants without replicates")
        if len(parts) == 1:
            return parts[0]
        return f"{', '.join(parts[:-1])} and {parts[-1]}"

    def moment(self) -> tuple[int, int]:
        if self.fourth != "none":
            return 4, max(self.replicates, 1)
        if self.third != "none" or self.replicates:
            return 3, max(self.replicates, 1)
        return 2, 1

    @property
    def extents(self) -> dict[int, Extent]:
        return {2: "full", 3: self.third, 4: self.fourth}

    def size(self) -> int:
        """Count the cumulants that are released."""
        variables = len(self.exponents)
        return self.replicates * variables**2 + sum(cell_count(variables, *pair) for pair in self.extents.items())

    def by_order(self) -> dict[int, Indices]:
        _check_size(self.size())
        return {order: cells(len(self.exponents), order, extent) for order, extent in self.extents.items()}

    def cells(self, coverage: Coverage) -> list[Indices]:
        return [at for at in self.by_order().values() if len(at)]

    def shape(self, coverage: Coverage) -> dict[str, Matrix]:
        size = len(coverage.variables)
        like: dict[str, Matrix] = {"replicates": np.zeros((self.replicates, size, size))}
        for order, at in self.by_order().items():
            like |= {f"order {order}": np.zeros(len(at)), f"rows {order}": coverage.denominators(at)[0]}
        return like

    def compute(self, rows: Rows) -> dict[str, Matrix]:
        scale, n = 2 ** rows.own(self.exponents), rows.count
        scatter, statistic = rows.scatter / np.outer(scale, scale), self.shape(rows.coverage)
        higher = PowerSums(lambda width: rows.chunks(rows.mean, scale, width), scatter, n, self.extents)
        for order, at in self.by_order().items():
            is_held, local = rows.locate(at)
            values = statistic[f"order {order}"]
            statistic[f"rows {order}"] = rows.denominators(at)
            if order == 2:
                # The same numbers as `Scatter` sends. If the two weighted the sites differently, their totals would be
                # two equations in the sites' own covariances.
                values[is_held] = scatter[*local.T]
            elif len(local):
                values[is_held] = higher.cumulants(local)
        if self.replicates and n > 2:
            own = _replicates(rows, scale, scatter, self.replicates)
            statistic["replicates"][:, np.outer(rows.held, rows.held)] = own.reshape(self.replicates, -1)
        return statistic


class AdjustedCumulants(Combined):
    """Cumulants of linear combinations of the columns, for holding categories fixed.

    With neither third nor fourth cumulants, it gives the combinations' sums of products.
    """

    name = "adjusted cumulants"
    sums_cumulants = True
    replicates: ClassVar[int] = 0

    third: Extent
    fourth: Extent

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "if a category is held fixed: the covariance of the columns and its levels, and then third and fourth "
            "cumulants of each column's residual on those levels"
        )

    def label(self) -> str:
        higher = _higher(self.third, self.fourth)
        return " and ".join(higher) + ", given the categories" if higher else "the covariance of columns and levels"

    def moment(self) -> tuple[int, int]:
        return max(self._orders), 1

    @property
    def extents(self) -> dict[int, Extent]:
        return {2: "full" if self.third == self.fourth == "none" else "none", 3: self.third, 4: self.fourth}

    def size(self) -> int:
        return sum(cell_count(len(self.weights), *pair) for pair in self.extents.items())

    def by_order(self) -> dict[int, Indices]:
        _check_size(self.size())
        return {order: cells(len(self.weights), order, self.extents[order]) for order in self._orders}

    def cells(self, coverage: Coverage) -> list[Indices]:
        return [cells(len(coverage.variables), order, self.extents[order]) for order in self._orders]

    def shape(self, coverage: Coverage) -> dict[str, Matrix]:
        return {f"order {order}": np.zeros(len(at)) for order, at in self.by_order().items()}

    def compute(self, rows: Rows) -> dict[str, Matrix]:
        def chunks(width: int) -> Iterator[tuple[Matrix, Matrix]]:
            return ((values.T, weights) for values, weights in self.chunks(rows, width))

        scatter = np.sum([(values.T * weights) @ values for values, weights in chunks(len(self.weights))], axis=0)
        higher = PowerSums(chunks, scatter, rows.count, self.extents)
        return {
            f"order {order}": scatter[*at.T] if order == 2 else higher.cumulants(at)
            for order, at in self.by_order().items()
        }

    @property
    def _orders(self) -> list[int]:
        return [order for order, extent in self.extents.items() if extent != "none"]


def _higher(third: Extent, fourth: Extent) -> list[str]:
    return [
        f"{'all' if extent == 'full' else 'pairwise'} {name} cumulants"
        for name, extent in (("third", third), ("fourth", fourth))
        if extent != "none"
    ]


def _check_size(size: int) -> None:
    if size > MAX_CELLS:
        raise not_allowed(f"they ask for more than {MAX_CELLS:,} cumulants")


def _replicates(data: Rows, scale: Matrix, scatter: Matrix, count: int) -> Matrix:
    """Split n·cum(a, a, b) into nearly independent replicates, one for each of `count` secret folds of the rows.

    A replicate is an equal share of the whole cumulant, plus the influence of its fold's rows on that cumulant. The
    influences add up to 0, so the replicates add up to the whole exactly, and no fold's size or mean has to be sent.
    """
    products, firsts = np.zeros((count, len(scale), len(scale))), np.zeros((count, len(scale)))
    sizes = np.zeros(count)
    for fold, rows, weights in _folds(data, scale, count):
        products[fold] += (rows.T * rows.T * weights) @ rows
        firsts[fold] += weights @ rows
        sizes[fold] += weights.sum()
    covariance, whole = scatter / len(data), products.sum(axis=0)
    influence = products - sizes[:, None, None] * whole / len(data)
    influence -= covariance.diagonal()[:, None] * firsts[:, None, :] + 2 * covariance * firsts[:, :, None]
    return np.asarray(third(whole, len(data)) / count + influence)


def _folds(data: Rows, scale: Matrix, count: int) -> Iterator[tuple[int, Matrix, Matrix]]:
    """Yield chunks of each fold's rows, with the fold's number and the rows' weights.

    A hash of the table assigns the rows to folds. So the coordinator cannot know the folds, and a repeated question
    gets the same folds and releases nothing new.
    """
    order = data.by_content()
    digests = sorted(hashlib.sha256(data[name][order].tobytes()).digest() for name in data.columns)
    generator = np.random.default_rng(int.from_bytes(hashlib.sha256(b"".join(digests)).digest()))
    dealt = np.empty(len(data), np.uint8)
    dealt[order] = generator.permutation(np.resize(generator.permutation(count).astype(np.uint8), len(data)))
    for chunk, weights in data.chunks(data.mean, scale):
        folds, dealt = dealt[: len(chunk)], dealt[len(chunk) :]
        for fold in range(count):
            yield fold, chunk[folds == fold], weights[folds == fold]
