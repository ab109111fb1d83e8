"""An example of your own statistic, in a package of its own. Every party of a study installs the package."""

from itertools import pairwise

import numpy as np

import securefed as sf

MOST_EDGES = 21


class Histogram(sf.Statistic):
    """Counts a column's values in bins: below the first edge, between each two edges, and from the last edge up."""

    name = "histogram"
    encoding = sf.Encoding(bound=1e9, resolution=1)
    kinds = ("number", "binary")

    column: str
    edges: list[float]

    def __post_init__(self) -> None:
        # The coordinator chooses the edges. With enough of them, it could read every value from the counts.
        if not 1 <= len(self.edges) <= MOST_EDGES:
            raise ValueError(f"give 1 to {MOST_EDGES} edges")
        if not all(low < high for low, high in pairwise([-np.inf, *self.edges, np.inf])):
            raise ValueError("the edges must be finite, and in increasing order")

    @classmethod
    def describe(cls, coverage: sf.Coverage) -> str:
        return (
            f"how many rows lie between up to {MOST_EDGES} edges in one column. Weights do not hide a small count, "
            "and many such questions can narrow a value down, though not say whose it is"
        )

    def columns(self) -> list[str]:
        return [self.column]

    def shape(self, coverage: sf.Coverage) -> np.ndarray:
        return np.zeros(len(self.edges) + 1)

    def compute(self, rows: sf.Rows) -> np.ndarray:
        bins = np.digitize(rows[self.column], self.edges)
        return np.bincount(bins, rows.weights, minlength=len(self.edges) + 1)

    def sensitivity(self) -> float:
        return 1  # adding or removing one row changes one count by 1

    def tabulate(self, total: sf.Total, coverage: sf.Coverage) -> sf.TableSection:
        bins = pairwise([-np.inf, *self.edges, np.inf])
        rows = [[f"[{low:g}, {high:g})", int(count)] for (low, high), count in zip(bins, total.value, strict=True)]
        return sf.TableSection([self.column, "rows"], rows)
