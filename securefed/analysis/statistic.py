"""The base class of everything that the sites compute from their tables."""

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
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, Moment, Proposal
from securefed.option_text import option
from securefed.protocol.question import RESTS_ON, plain_params
from securefed.protocol.total import Total
from securefed.results.sections import TableSection
from securefed.tables.coverage import Coverage
from securefed.tables.questions import COLUMNS, PATIENT, SCREENED, TAILS, TRIMMED, WHERE
from securefed.tables.rows import Rows, not_allowed
from securefed.tables.schema import ColumnKind
from securefed.tables.tensor_cells import cells

_OWN_PARAMETERS = (COLUMNS, PATIENT, RESTS_ON, SCREENED, TRIMMED, WHERE)
"""The parameters that belong to a question as a whole, and not to its statistic."""


class Statistic(msgspec.Struct, forbid_unknown_fields=True):
    """Numbers that each site computes from its rows, and of which the coordinator sees only the sum.

    To define one, subclass this, set `name`, and write `describe`, `shape` and `compute`.

    The subclass's annotated attributes are its parameters, and an instance is one question. A site checks the
    parameters' types. The coordinator chooses their values, so raise ValueError in `__post_init__` for any value
    that would reveal too much.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Increase it when the computation changes. A study fixes the version, and a site with another one refuses."""
    encoding: ClassVar[Encoding] = Encoding()
    """The largest value and the resolution of its numbers, as a new study will record them."""
    kinds: ClassVar[tuple[ColumnKind, ...]] = ("number", "binary", "category")
    """The kinds of column that it can read."""
    accumulates: ClassVar[bool] = False
    """Whether answers for different sets of columns are pieces of one larger array, as cumulants are.

    The rule of released numbers then limits the size of all the pieces together.
    """
    counted_with: ClassVar[tuple[str, ...]] = ()
    """Names of statistics whose answers, over the whole study, count together under the rule of released numbers.

    Set it if other parameters give new equations in the same rows, as other coefficients do in a regression.
    """
    keeps_incomplete_rows: ClassVar[bool] = False
    """Whether each column's sums use all the rows that have that column, as in a baseline table."""
    sums_cumulants: ClassVar[bool] = False
    """Whether it releases so many numbers about each column, as cumulants do, that the rows need noisier weights."""
    needs_independent_rows: ClassVar[bool] = False
    """Whether it takes each row for another patient. It is then refused if some patient has several rows."""
    is_table_of_counts: ClassVar[bool] = False
    """Whether it only counts people by ranges of a value. The rule of released numbers then does not apply."""
    is_optional: ClassVar[bool] = False
    """Whether an analysis has an answer without this statistic. If so, it gets a lower limit of released numbers."""
    is_screening: ClassVar[bool] = False
    """Whether it is one of the opening counts, on which the rules for later sums rest."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        """Say what it releases, for the site that is asked to approve a study of these columns."""
        raise NotImplementedError

    def shape(self, coverage: Coverage) -> Any:
        """Return zeros in the structure of `compute`'s result: an array, or a list or dict of arrays."""
        raise NotImplementedError

    def compute(self, rows: Rows) -> Any:
        """Return one site's numbers, from its complete rows. Multiply what each row adds by `rows.weights`."""
        raise NotImplementedError

    @classmethod
    def uses_weights(cls) -> bool:
        """Say whether the statistic uses the secret weights, and so is blurred. `securefed check` tells the sites.

        By default this is True if the code of `compute` itself reads `rows.weights`, `rows.mean` or `rows.scatter`.
        Override it if `compute` leaves that to another function.
        """
        code = cls.compute.__code__
        read = _attributes_read(code, code.co_varnames[1]) if code.co_argcount > 1 else ()
        return not {"weights", "mean", "scatter"}.isdisjoint(read)

    @classmethod
    def gives_equations(cls) -> bool:
        """Say whether its numbers are equations in whole rows, which the rule of released numbers limits."""
        return not (cls.is_screening or cls.keeps_incomplete_rows or cls.is_table_of_counts)

    def columns(self) -> Sequence[str]:
        """Name the columns that it reads. By default it reads all the columns of the analysis."""
        return ()

    def label(self) -> str:
        """Name this release in a result's disclosure."""
        return f"the {self.name}" + "".join(f", {name} {value!r:.60}" for name, value in self.params().items())

    def tabulate(self, total: Total, coverage: Coverage) -> TableSection:
        """Return the total as the table that `ask` shows. By default each number has its own row."""
        return TableSection(["entry", "total"], [[name, value] for name, value in _entries(total.value, "")])

    def sensitivity(self) -> float | None:
        """Return the L2 sensitivity, if known: the most by which one row can move the result. The audit tests it."""
        return None

    def takes_partial_sites(self) -> bool:
        """Whether a site that lacks some of the columns computes what it can. Otherwise it adds zeros."""
        return False

    def cells(self, coverage: Coverage) -> list[Indices]:
        """List the cells: the single columns, pairs or larger groups from which its numbers are computed.

        The rules count the sites that hold each cell. Each array has one cell in each row, as positions of columns.
        """
        return [cells(len(coverage.variables), 1)]

    def moment(self) -> tuple[int, int] | None:
        """For the rule of extreme values: how many values it multiplies at most, and into how many parts it splits the
        rows. A covariance gives (2, 1). None means that no single value can dominate its numbers."""
        return None

    def subgroups(self) -> tuple[str, ...]:
        """Name the columns by whose levels it splits the rows. The rule of rare values then applies in each part."""
        return ()

    def weighting(self) -> str:
        """Name how it weights the sites, if its parameters give a choice.

        A site allows only one weighting of its table, since two totals would be two equations in the sites' numbers.
        """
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
            is_optional=self.is_optional,
        )

    def is_announced_by(self, plan: AnalysisPlan) -> bool:
        """Say whether the screening was made for a sum like this one. If not, the rules' counts do not cover it."""
        if self.subgroups() not in ((), plan.strata_columns) or (self.sums_cumulants and not plan.has_cumulants):
            return False
        return self.name == TAILS or self.keeps_incomplete_rows == plan.keeps_incomplete_rows

    @classmethod
    def check_repeats(cls, flow: PatientFlow) -> None:
        """Raise if some patient has several rows, and this statistic cannot allow for that."""
        if cls.needs_independent_rows:
            flow.check_one_row_each(
                f"the statistic {cls.name!r}",
                "estimate effects with a stated "
                + option("adjustment_set")
                + " in a model that the sites fit together, whose errors are clustered by patient",
            )

    def params(self) -> dict[str, Any]:
        """Return the parameters as plain values, in the form in which a question carries them."""
        return plain_params(msgspec.to_builtins(self, enc_hook=lambda array: array.tolist()))

    @classmethod
    def from_params(cls, params: Mapping[str, Any], strict: bool = True) -> Self:
        """Rebuild the statistic from a question's parameters, and refuse any of the wrong name, type or value."""
        try:
            return msgspec.convert(
                {name: params[name] for name in params if name not in _OWN_PARAMETERS}, cls, strict=strict
            )
        except msgspec.ValidationError as error:
            takes = ", ".join(cls.__struct_fields__) or "none"
            raise not_allowed(f"{error}; the parameters of {cls.name!r} are {takes}") from None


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
