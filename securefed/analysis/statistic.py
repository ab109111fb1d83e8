"""Something that each site computes from its table, and of which only the sum is seen."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from types import CodeType
from typing import Any, ClassVar, Self

import msgspec
import numpy as np

from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Indices
from securefed.disclosure.rule import AnalysisPlan, Moment, Proposal
from securefed.protocol.question import RESTS_ON, plain_params
from securefed.protocol.total import Total
from securefed.results.sections import TableSection
from securefed.tables.coverage import Coverage
from securefed.tables.questions import COLUMNS, SCREENED, TAILS, TRIMMED
from securefed.tables.rows import Rows, not_allowed
from securefed.tables.schema import ColumnKind
from securefed.tables.tensor_cells import cells

_OWN_PARAMETERS = (COLUMNS, RESTS_ON, SCREENED, TRIMMED)  # of the question, and not of its statistic


class Statistic(msgspec.Struct, forbid_unknown_fields=True):
    """Subclass this, set `name`, and write `describe`, `shape` and `compute`.

    The subclass's annotated attributes are its parameters, and an instance is one question. A site checks the
    parameters' types. The coordinator chooses their values, so refuse in `__post_init__`, with ValueError, any that
    would give too much away.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when the computation changes. A study names the version, and a site with another does not answer."""
    encoding: ClassVar[Encoding] = Encoding()
    """The bound and the grid that a new study gives it."""
    kinds: ClassVar[tuple[ColumnKind, ...]] = ("number", "binary", "category")
    """Of the columns that it can read."""
    accumulates: ClassVar[bool] = False
    """Whether answers on different columns are parts of one larger whole, whose size the rules must then limit."""
    counted_with: ClassVar[tuple[str, ...]] = ()
    """If each answer is further equations in the same rows: the statistics whose numbers add up over the study."""
    keeps_incomplete_rows: ClassVar[bool] = False
    """Whether each column's sums use all the rows that have that column, as in a baseline table."""
    sums_cumulants: ClassVar[bool] = False
    """Whether it may release so many numbers of each column that all rows need heavier blurring."""
    is_screening: ClassVar[bool] = False
    """Whether it opens an analysis, with counts on which the rules for later sums rest."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        """Say what it releases, for the site that is asked to approve a study of these columns."""
        raise NotImplementedError

    def shape(self, coverage: Coverage) -> Any:
        """Return zeros in the structure of `compute`'s result: an array, or a list or dict of arrays."""
        raise NotImplementedError

    def compute(self, rows: Rows) -> Any:
        """Return one site's numbers, from its complete rows. Multiply each row's part by `rows.weights`."""
        raise NotImplementedError

    @classmethod
    def uses_weights(cls) -> bool:
        """Say whether its totals are blurred, which `check` tells the sites.

        By default that is so if `compute` itself reads `rows.weights`, `rows.mean` or `rows.scatter`. Override this
        if it leaves that to another function.
        """
        code = cls.compute.__code__
        read = _attributes_read(code, code.co_varnames[1]) if code.co_argcount > 1 else ()
        return not {"weights", "mean", "scatter"}.isdisjoint(read)

    def columns(self) -> Sequence[str]:
        """Name the columns that it reads. By default it reads those of the analysis."""
        return ()

    def label(self) -> str:
        """Name this release in a result's disclosure."""
        return f"the {self.name}" + "".join(f", {name} {value!r:.60}" for name, value in self.params().items())

    def tabulate(self, total: Total, coverage: Coverage) -> TableSection:
        """Lay the total out for people. By default each number has a row."""
        return TableSection(["entry", "total"], [[name, value] for name, value in _entries(total.value, "")])

    def sensitivity(self) -> float | None:
        """The most by which one row moves the result, as a Euclidean length, if that is bounded. The audit tests it."""
        return None

    def takes_partial_sites(self) -> bool:
        """Whether a site that lacks some of the columns computes what it can. Otherwise it adds zeros."""
        return False

    def cells(self, coverage: Coverage) -> list[Indices]:
        """List the groups of columns behind its numbers, by which the sites behind each number are counted."""
        return [cells(len(coverage.variables), 1)]

    def moment(self) -> tuple[int, int] | None:
        """For the rule of extreme values: the most columns that it multiplies, and the parts that it splits rows in."""
        return None

    def subgroups(self) -> tuple[str, ...]:
        """Name the columns by whose levels it splits the rows. The rule of rare values then holds in each part."""
        return ()

    def weighting(self) -> str:
        """Name how it weights the sites, if its parameters give a choice. The same rows are summed under only one."""
        return ""

    def proposal(self, coverage: Coverage, plan: AnalysisPlan) -> Proposal:
        """Describe this sum to the disclosure rules."""
        moment, weighting = self.moment(), self.weighting()
        return Proposal(
            coverage=coverage,
            plan=plan,
            columns=tuple(self.columns()) if plan.keeps_incomplete_rows else coverage.variables,
            columns_in_strata=tuple(self.columns()) if self.subgroups() else (),
            cells=self.cells(coverage),
            moment=Moment(*moment) if moment else None,
            weighting=(self.name, weighting) if weighting else None,
        )

    def is_announced_by(self, plan: AnalysisPlan) -> bool:
        """Say whether the analysis's counts and weights were made for a sum like this one."""
        if self.subgroups() not in ((), plan.strata_columns) or (self.sums_cumulants and not plan.has_cumulants):
            return False
        return self.name == TAILS or self.keeps_incomplete_rows == plan.keeps_incomplete_rows

    def params(self) -> dict[str, Any]:
        """Return the parameters as they travel."""
        return plain_params(msgspec.to_builtins(self, enc_hook=lambda array: array.tolist()))

    @classmethod
    def from_params(cls, params: Mapping[str, Any], strict: bool = True) -> Self:
        try:
            return msgspec.convert(
                {name: params[name] for name in params if name not in _OWN_PARAMETERS}, cls, strict=strict
            )
        except msgspec.ValidationError as error:
            takes = ", ".join(cls.__struct_fields__) or "none"
            raise not_allowed(f"{error}; those of {cls.name!r} are {takes}") from None


def _attributes_read(code: CodeType, variable: str) -> Iterator[str]:
    """Yield the attributes of one variable that a function reads, also in its comprehensions and inner functions."""
    for first, second in pairwise(dis.get_instructions(code)):
        loaded = first.argval[-1] if isinstance(first.argval, tuple) and first.argval else first.argval
        if second.opname == "LOAD_ATTR" and loaded == variable:
            yield second.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attributes_read(constant, variable)


def _entries(value: Any, path: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _entries(item, f"{path} {name}".lstrip())
    else:
        for index, number in np.ndenumerate(value):
            yield " ".join([path, *map(str, index)]).strip() or "all", float(number)
