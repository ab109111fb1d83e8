"""What the writers of files and pages read from a result.

A result imports the writers, for `result.save(path)`. The writers see only this interface, and so do not import it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from securefed.protocol.released import Disclosure
from securefed.results.sections import GraphSection, Section

if TYPE_CHECKING:
    import pandas as pd

SomeSection = TypeVar("SomeSection", bound=Section)


class Flow(NamedTuple):
    """What became of the tables' rows in one analysis. `Result` describes each count, and None stands for unknown."""

    excluded: int
    dropped: int | None
    left_out: int | None
    rows: int
    patients: int | None
    events: int | None
    patients_by_arm: list[tuple[str, int]]


class Presentable(Protocol):
    """The members of `Result` that the writers use. `Result` describes each of them."""

    @property
    def title(self) -> str: ...

    @property
    def headings(self) -> list[str]: ...

    @property
    def flow(self) -> Flow: ...

    @property
    def subtitle(self) -> str: ...

    @property
    def patient_flow(self) -> list[str]: ...

    @property
    def warnings(self) -> list[str]: ...

    @property
    def notes(self) -> list[str]: ...

    @property
    def disclosure(self) -> Disclosure: ...

    @property
    def sections(self) -> tuple[Section, ...]: ...

    @property
    def exported_graph(self) -> GraphSection: ...

    def section(self, kind: type[SomeSection]) -> SomeSection: ...

    def to_frame(self) -> pd.DataFrame: ...

    def to_dict(self) -> dict[str, Any]: ...
