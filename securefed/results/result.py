"""What every analysis returns, and the layout of its JSON file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
import pandas as pd

from securefed.errors import InputError
from securefed.files import PathLike, concerning, read_bytes
from securefed.names import listed
from securefed.protocol.documents import read_document
from securefed.protocol.released import Disclosure
from securefed.results import export
from securefed.results.presentable import Flow, SomeSection
from securefed.results.remarks import counted
from securefed.results.sections import (
    ContentSection,
    DiagnosticsSection,
    DisclosureSection,
    GraphSection,
    Section,
    TableSection,
)

if TYPE_CHECKING:
    import networkx as nx

FORMAT_VERSION = 2


class StoredResult(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="kind", tag="sections"):
    """A result as its JSON file has it. Each built-in method adds its own keys in a subclass."""

    method: str
    variables: list[str]
    rows: int
    warnings: list[str]
    notes: list[str]
    disclosure: Disclosure
    extra_sections: tuple[ContentSection, ...] = msgspec.field(default=(), name="sections")
    dropped: int | None = None
    left_out: int | None = None
    sites: int | None = None
    events: int | None = None
    patients: int | None = None
    where: str | None = None
    excluded: int = 0
    matched: int | None = None

    def common_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in StoredResult.__struct_fields__}

    def to_result(self) -> Result:
        return Result(**self.common_fields())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """What an analysis found, with the reasons to doubt it and what it disclosed."""

    kind: ClassVar[str] = "sections"

    method: str
    variables: list[str]
    rows: int
    """How many rows were used, at all sites together."""
    warnings: list[str]
    """Reasons to doubt the result. A warning about one site's table is shown only at that site."""
    notes: list[str]
    """What was done differently from the usual, and why."""
    disclosure: Disclosure
    extra_sections: tuple[ContentSection, ...] = ()
    """The tables of a user's own analysis. The built-in methods make their sections from their own attributes."""
    dropped: int | None = None
    """How many rows were not used because of missing values. None under differential privacy."""
    left_out: int | None = None
    """How many rows were not used for another reason: they were outliers, or their site could not take part."""
    sites: int | None = None
    """How many sites have rows in the result."""
    events: int | None = None
    """How many events the rows in use have. None unless there is a single outcome that is binary or a count."""
    patients: int | None = None
    """How many patients the rows in use are of. None under differential privacy, and in a result of version 0.2."""
    where: str | None = None
    """The filter that selected the rows, if there was one."""
    excluded: int = 0
    """How many rows failed the filter. It is not known under differential privacy, and is then 0."""
    matched: int | None = None
    """For linked tables: how many patients are at every site. The others count as `left_out`."""

    @property
    def title(self) -> str:
        return self.method[:1].upper() + self.method[1:]

    @property
    def headings(self) -> list[str]:
        """Titles for this result among others in a report, from the shortest to the most precise."""
        return [self.title + self._among]

    @property
    def _among(self) -> str:
        return f", where {self.where}" if self.where else ""

    @property
    def subtitle(self) -> str:
        sites = self.sites or len(self.disclosure.contributors)
        return f"{counted(len(self.variables), 'variable')}, {self.rows:,} rows{self._of_patients} at {sites} sites"

    @property
    def _of_patients(self) -> str:
        """Words such as " of 600 patients", if some patient has several rows."""
        return "" if self.patients in (None, self.rows) else f" of {self.patients:,} patients"

    @property
    def patient_flow(self) -> list[str]:
        """A line that says how many rows were used, and why the others were not. No counts under privacy."""
        if self.dropped is None:
            return [f"Only the rows with {self.where} were used."] if self.where else []
        line = f"Rows: {self.rows:,}{self._of_patients} were used, and {self.dropped:,} dropped for missing values."
        if self.where:
            line += f" The filter {self.where} excluded {self.excluded:,}."
        if self.matched is not None:
            line += f" Another {self.left_out or 0:,} patients are not at every site."
        elif self.left_out:
            line += f" Another {self.left_out:,} were left out, for the reasons in the notes and warnings."
        if self.events is not None:
            line += f" Events: {self.events:,}."
        return [line]

    @property
    def patients_by_arm(self) -> list[tuple[str, int]]:
        """Each arm in words, with its patients, if the result has arms."""
        return []

    @property
    def flow(self) -> Flow:
        """The counts for a report's table of the flow of patients."""
        counts = self.excluded, self.dropped, self.left_out, self.rows, self.patients, self.events
        return Flow(*counts, self.patients_by_arm)

    @property
    def sections(self) -> tuple[Section, ...]:
        """Everything that a report shows, in order."""
        diagnostics = DiagnosticsSection(self.warnings, self.notes)
        return diagnostics, *self._own_sections(), *self.extra_sections, DisclosureSection(self.disclosure)

    def section(self, kind: type[SomeSection]) -> SomeSection:
        """Return the first section of this kind."""
        for section in self.sections:
            if isinstance(section, kind):
                return section
        raise InputError(f"this result has no {kind.__struct_config__.tag}; save it as .json, .csv or .html")

    @property
    def exported_graph(self) -> GraphSection:
        """The graph for other programs to read: that of `to_networkx`, and of CSV, GraphML and DOT files."""
        return self.section(GraphSection)

    def to_frame(self) -> pd.DataFrame:
        """Return the main table."""
        table = self.section(TableSection)
        return pd.DataFrame(table.rows, columns=table.headings)

    def to_networkx(self) -> nx.DiGraph:
        """Return the graph, with undirected edges in both directions."""
        import networkx as nx

        section = self.exported_graph
        graph = nx.DiGraph()
        graph.add_nodes_from(section.nodes)
        for edge in section.arcs:
            graph.add_edge(edge.source, edge.target)
            if edge.direction:
                graph.edges[edge.source, edge.target]["direction"] = edge.direction
        return graph

    def to_dict(self) -> dict[str, Any]:
        """Return the whole result as plain JSON values."""
        stored = self._stored(**{name: getattr(self, name) for name in StoredResult.__struct_fields__})
        document = msgspec.json.decode(msgspec.json.encode(stored, enc_hook=_plain))
        return {"format": "securefed result", "version": FORMAT_VERSION, **document}

    def save(self, path: PathLike) -> None:
        """Write .json, which `load_result` opens; .csv; an .html report; or a graph as .graphml, .dot, .png or .svg."""
        export.save(self, path)

    def __repr__(self) -> str:
        return f"<Result of {self.method}: {self.subtitle}>"

    def _own_sections(self) -> tuple[Section, ...]:
        return ()

    def _stored(self, **common: Any) -> StoredResult:
        return StoredResult(**common)

    def _repr_html_(self) -> str:
        return export.for_notebook(self)


def load_as(path: PathLike, kinds: Any) -> Result:
    """Open a result's JSON file, given the union of the subclasses of `StoredResult` that it may hold."""
    with concerning(path):
        stored: StoredResult = read_document("result", FORMAT_VERSION, read_bytes(path), kinds)
        try:
            return stored.to_result()
        except ValueError as error:
            raise InputError(f"the result file is damaged: {error}") from None


def save_report(results: Sequence[Result], path: PathLike) -> None:
    """Write one HTML page of several results, such as a baseline table and two effects, and of what they disclosed."""
    results = listed(results)
    if not results or not all(isinstance(result, Result) for result in results):
        raise InputError("a report takes one or more results, as the analyses or load_result return them")
    export.save_page(results, path)


def finite(number: float) -> float | None:
    """Return the number, or None in place of NaN and infinity, which sections and JSON cannot hold."""
    return float(number) if math.isfinite(number) else None


def _plain(value: Any) -> Any:
    """Turn a subclass of str, or a NumPy value, into a type that JSON has."""
    return str(value) if isinstance(value, str) else value.tolist()
