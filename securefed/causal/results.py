"""What the results of discovery and of effect estimation have in common."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import networkx as nx

from securefed.federation.disclosure import Disclosure

VERSION = 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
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
            "format": f"securefed {self.kind}",
            "version": VERSION,
            "method": self.method,
            "variables": list(self.variables),
            **self._findings(),
            "rows": self.rows,
            "warnings": list(self.warnings),
            "notes": list(self.notes),
            "disclosure": msgspec.json.decode(msgspec.json.encode(self.disclosure)),
        }

    def to_networkx(self) -> nx.DiGraph:
        raise NotImplementedError

    def _findings(self) -> dict[str, Any]:
        raise NotImplementedError


def json_number(number: float) -> float | None:
    """JSON has no NaN."""
    return float(number) if math.isfinite(number) else None
