"""What the results of discovery and of effect estimation have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import networkx as nx

from securefed.federation.disclosure import Disclosure
from securefed.files import PathLike
from securefed.report import export

VERSION = 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(ABC):
    kind: ClassVar[str]

    method: str
    variables: list[str]
    rows: int
    """Over all sites."""
    warnings: list[str]
    """Reasons to doubt the result. What concerns one site's table is shown to that site, and is not kept here."""
    notes: list[str]
    """What was done differently from the usual, and why."""
    disclosure: Disclosure

    def to_dict(self) -> dict[str, Any]:
        """Return the whole result as plain JSON values."""
        return {
            "format": "securefed result",
            "version": VERSION,
            "kind": self.kind,
            "method": self.method,
            "variables": list(self.variables),
            **self._findings(),
            "rows": self.rows,
            "warnings": list(self.warnings),
            "notes": list(self.notes),
            "disclosure": msgspec.json.decode(msgspec.json.encode(self.disclosure)),
        }

    def save(self, path: PathLike) -> None:
        """Write .json, which `load_result` opens; .csv, .graphml or .dot; .png or .svg; or an .html report."""
        export.save(self.to_dict(), path)

    @abstractmethod
    def to_networkx(self) -> nx.DiGraph: ...

    @abstractmethod
    def _findings(self) -> dict[str, Any]: ...

    def _repr_html_(self) -> str:
        from securefed.report.page import fragment

        return fragment(self.to_dict())


def json_number(number: float) -> float | None:
    """JSON has no NaN."""
    return float(number) if math.isfinite(number) else None
