"""Converts a study file of version 1 or 2 into a study under today's rules and protocol.

Two kinds of study change in what their sites release. They get a new hash, so every party must approve them once more:

- A study of tables that is not private now gets blurred totals.
- A SecAgg study that claimed to withstand more colluders than its `min_sites` allows now claims fewer.

Any other study keeps its hash and its approvals.
"""

import hashlib
import math
from typing import Any, NamedTuple

import msgspec


class EarlierStudy(NamedTuple):
    """The text and the hash of the earlier file from which a study was converted."""

    text: str
    hash: bytes
    is_unchanged: bool
    """Whether the sites release just what they did before, so that the study keeps its hash and its approvals."""

    def hash_after_conversion(self, version: int, converted: object) -> bytes:
        """Return the converted study's hash. If conversion changed the study, the new hash also covers the old one."""
        if self.is_unchanged:
            return self.hash
        return hashlib.sha256(msgspec.msgpack.encode((version, converted, self.hash), order="sorted")).digest()


# The layout of versions 1 and 2, from which their hashes are computed. A field at its default was left out.


class _Settings(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A group of settings in an earlier study file."""


class _Party(msgspec.Struct):
    name: str
    identity: bytes
    backend_key: bytes = b""


class _Grid(_Settings):
    bound: float
    resolution: float


class _Column(_Settings):
    kind: str = "number"
    levels: tuple[str, ...] | None = None
    unit: str = ""
    bounds: tuple[float, float] | None = None


class _Rules(_Settings):
    min_rows: int
    min_differing: int
    max_release_ratio: float | None
    close_rows: str = "allow"
    max_row_share: float | None = None
    small_sites: str = "refuse"


class _Privacy(_Settings):
    epsilon: float
    delta: float
    colluders: int
    shares: int
    sensitivity: float | None = None


class _Study(_Settings):
    backend: str
    backend_options: dict[str, Any]
    statistics: dict[str, _Grid]
    min_contributors: int
    min_sites: int
    max_sums: int | None
    max_message_bytes: int
    rules: _Rules
    columns: dict[str, tuple[str, ...]]
    sites: tuple[_Party, ...]
    coordinator: _Party
    key_holder: _Party | None
    schema: dict[str, _Column] = {}
    versions: dict[str, int] = {}
    edition: int = 1
    """Which set of disclosure rules and statistics the study used."""
    messages: int = 1
    models: bool = False
    privacy: _Privacy | None = None


# The encodings of the statistics that a converted study needs. They are fixed here, since they go into its hash.
_NOISY_COUNTS = _Grid(2.0**40, 2.0**-16)
_WIDE = _Grid(2.0**240, 2.0**-260)
_COMBINATIONS = _Grid(2.0**50, 2.0**-40)
_FITS = _Grid(2.0**100, 2.0**-80)
_OPENING = {"flow": _Grid(2.0**50, 1.0), "counts": _NOISY_COUNTS, "tails": _WIDE, "screening": _WIDE}
_BASELINE = {"baseline counts": _NOISY_COUNTS, "baseline means": _WIDE}
_ADDED_TO_THE_FIRST_EDITION = {
    "cumulants": dict.fromkeys(("adjusted cumulants", "entropies", "fit check"), _COMBINATIONS),
    "scatter": dict.fromkeys(("residuals", "regression", "site fits", "weighted outcomes"), _FITS)
    | {"fit check": _COMBINATIONS}
    | _BASELINE,
    "edge votes": {"site fits": _FITS},
}
"""For each statistic that a study of edition 1 may allow: the further statistics that its method now needs."""


def convert_study(version: int, document: dict[str, Any]) -> tuple[dict[str, Any], EarlierStudy | None]:
    """Return a study file's fields in today's layout, and the earlier study if a conversion was needed."""
    if version > 2:
        return document, None
    stored = msgspec.convert(document, _Study)
    converted = {name: value for name, value in document.items() if name != "edition"} | {"messages": 2}
    if stored.columns:
        converted["rules"] = _rules(stored)
    is_blurred_now = bool(stored.columns) and stored.privacy is None
    if is_blurred_now:
        converted["statistics"] = msgspec.to_builtins(_statistics(stored))
    converted["backend_options"] = _backend_options(stored)
    if converted == document and not stored.columns:
        return document, None
    header = {"format": "securefed study", "version": version}
    earlier = EarlierStudy(
        msgspec.json.format(msgspec.json.encode(header | msgspec.to_builtins(stored)), indent=2).decode() + "\n",
        _hash(version, stored),
        is_unchanged=not is_blurred_now and converted["backend_options"] == stored.backend_options,
    )
    return converted, earlier


def hash_in_version_1(document: dict[str, Any]) -> bytes:
    """Return the hash that a study of arrays with these fields had in version 1. For a study of tables, return b""."""
    if document["columns"]:
        return b""
    stored = msgspec.convert(document | {"messages": 1}, _Study)
    return _hash(2 if stored.versions else 1, stored)


def _hash(version: int, stored: _Study) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode((version, stored), order="sorted")).digest()


def _backend_options(stored: _Study) -> dict[str, Any]:
    """Lower SecAgg's `collusion`, if need be, so that any `min_sites` contributors include two honest sites."""
    options, sites = stored.backend_options, len(stored.sites)
    if stored.backend != "secagg" or stored.min_sites >= sites:
        return options
    collusion = options.get("collusion")
    most_colluders = max(stored.min_sites - 2, 0)
    if isinstance(collusion, float) and math.floor(collusion * sites + 1e-9) > most_colluders:
        return options | {"collusion": most_colluders / sites}
    return options


def _rules(stored: _Study) -> dict[str, Any]:
    """Keep the settings that the sites chose. small_sites="refuse" was the default, so it gets today's default."""
    rules = {name: getattr(stored.rules, name) for name in ("min_rows", "min_differing", "max_release_ratio")}
    if stored.edition > 1:
        rules["max_row_share"] = stored.rules.max_row_share or 1.0
    if stored.rules.small_sites == "sit out":
        rules["small_sites"] = "sit out"
    return rules


def _statistics(stored: _Study) -> dict[str, _Grid]:
    """Return the study's statistics, with those added that its methods now need."""
    statistics = _OPENING | {name: grid for name, grid in stored.statistics.items() if name not in _OPENING}
    if stored.edition == 1:
        for name in stored.statistics:
            statistics |= _ADDED_TO_THE_FIRST_EDITION.get(name, {})
    if "baseline counts" in statistics:
        statistics |= _BASELINE
    return statistics
