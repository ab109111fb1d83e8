"""What every analysis returns, and the one schema by which that is written and read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import msgspec
import pandas as pd

from securefed.errors import InputError
from securefed.files import PathLike
from securefed.protocol.released import Disclosure
from securefed.results.sections import (
    DiagnosticsSection,
    DisclosureSection,
    Finding,
    GraphSection,
    Section,
    TableSection,
)

if TYPE_CHECKING:
    import networkx as nx

NEWEST_VERSION = 2

SomeSection = TypeVar("SomeSection", bound=Section)


class StoredResult(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="kind", tag="sections"):
    """A result's file. Kinds of result that programs read by their own keys add those in a subclass."""

    method: str
    variables: list[str]
    rows: int
    warnings: list[str]
    notes: list[str]
    disclosure: Disclosure
    findings: tuple[Finding, ...] = msgspec.field(default=(), name="sections")
    dropped: int | None = None
    left_out: int | None = None
    sites: int | None = None
    events: int | None = None

    def common(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in StoredResult.__struct_fields__}

    def result(self) -> Result:
        return Result(**self.common())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """What an analysis found, with the reasons to doubt it and what it disclosed."""

    kind: ClassVar[str] = "sections"

    method: str
    variables: list[str]
    rows: int
    """How many rows were used, at all sites together."""
    warnings: list[str]
    """Reasons to doubt the result. What concerns one site's table is shown to that site, and is not kept here."""
    notes: list[str]
    """What was done differently from the usual, and why."""
    disclosure: Disclosure
    findings: tuple[Finding, ...] = ()
    """Tables, graphs and estimates, beyond any that a subclass has attributes for."""
    dropped: int | None = None
    """How many rows were not used because of missing values. None under differential privacy."""
    left_out: int | None = None
    """How many rows were not used for any other reason: trimmed, or at a site that could add nothing."""
    sites: int | None = None
    """How many sites have rows in the result."""
    events: int | None = None
    """For the effect on one outcome that is binary or a count: how many events the rows in use have."""

    @property
    def title(self) -> str:
        return self.method[:1].upper() + self.method[1:]

    @property
    def subtitle(self) -> str:
        variables = f"{len(self.variables)} variable{'s' * (len(self.variables) != 1)}"
        return f"{variables}, {self.rows:,} rows at {self.sites or len(self.disclosure.contributors)} sites"

    @property
    def sections(self) -> tuple[Section, ...]:
        """All that a report shows."""
        diagnostics = DiagnosticsSection(self.warnings, self.notes)
        return diagnostics, *self._own_sections(), *self.findings, DisclosureSection(self.disclosure)

    def section(self, kind: type[SomeSection]) -> SomeSection:
        """Return the first section of this kind."""
        for section in self.sections:
            if isinstance(section, kind):
                return section
        raise InputError(f"this result has no {kind.__struct_config__.tag}; save it as .json, .csv or .html")

    def to_frame(self) -> pd.DataFrame:
        """Return the main table."""
        table = self.section(TableSection)
        return pd.DataFrame(table.rows, columns=table.headings)

    def to_networkx(self) -> nx.DiGraph:
        """Return the graph, with undirected edges in both directions."""
        import networkx as nx

        section, graph = self.section(GraphSection), nx.DiGraph()
        graph.add_nodes_from(section.nodes)
        graph.add_edges_from((edge.source, edge.target) for edge in section.arcs)
        return graph

    def to_dict(self) -> dict[str, Any]:
        """Return the whole result as plain JSON values."""
        stored = self._stored(**{name: getattr(self, name) for name in StoredResult.__struct_fields__})
        document = msgspec.json.decode(msgspec.json.encode(stored, enc_hook=_plain))
        # What an earlier file did not have, it does not get back.
        for part in (document["disclosure"], *document["disclosure"]["released"]):
            for name in ("budget", "rules", "date", "command", "columns", "privacy"):
                if not part.get(name, True):
                    del part[name]
        # The lowest version that can hold it, so that an earlier release opens it if it can.
        is_version_1 = self._fits_version_1() and not (self.findings or self.disclosure.privacy)
        return {"format": "securefed result", "version": 1 if is_version_1 else NEWEST_VERSION, **document}

    def save(self, path: PathLike) -> None:
        """Write .json, which `load_result` opens; .csv; an .html report; or a graph as .graphml, .dot, .png or .svg."""
        from securefed.results.export import save

        save(self, path)

    def __repr__(self) -> str:
        return f"<Result of {self.method}: {self.subtitle}>"

    def _fits_version_1(self) -> bool:
        return False

    def _own_sections(self) -> tuple[Section, ...]:
        return ()

    def _stored(self, **common: Any) -> StoredResult:
        return StoredResult(**common)

    def _repr_html_(self) -> str:
        from securefed.results.page import fragment

        return fragment(self)


def finite(number: float) -> float | None:
    """Sections, like JSON, have None where arrays have NaN."""
    return float(number) if math.isfinite(number) else None


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, str) else value.tolist()
