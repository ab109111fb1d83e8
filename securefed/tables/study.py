"""`securefed.Study`: the protocol's study, together with the settings for tables.

This module imports no pandas, so that a study of arrays or models stays quick to load.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeGuard

import msgspec

from securefed.arithmetic.encoding import Encoding
from securefed.backends import Backend
from securefed.errors import StudyError, quoted, require, unknown
from securefed.forking import cached_property
from securefed.names import key
from securefed.option_text import option, setting
from securefed.privacy.guarantee import Privacy
from securefed.protocol.keys import PublicKeys
from securefed.protocol.refusals import DATA_CHANGED
from securefed.protocol.study import MAX_MESSAGE_BYTES, BaseStudy, ProofKind, ordered, repeated
from securefed.protocol.study_file import EMPTY_SECTION, NEWEST_VERSION, Section, StoredSettings
from securefed.tables.questions import (
    FLOW,
    LINKED_STATISTICS,
    MOMENTS,
    OPENING_STATISTICS,
    PRIVATE_STATISTICS,
    TABLE_REFUSALS,
    Columns,
)
from securefed.tables.rule_settings import Rules, StoredRules, stored_rules
from securefed.tables.schema import Column, Schema

BLURRED = (
    "Totals are blurred: each row has a secret weight near 1, and counts of people have noise. That is no guarantee, "
    "and is not differential privacy."
)
_EXACT_TABLES = (
    "Two exact totals whose rows differ by a few people give those people's values, and the coordinator sees small "
    "counts exactly."
)

_MOST_LINKED_SITES = 4
_TRUST_IN_LINKING = (
    "Each site learns which of its patients are at every site, and have a value in every column of the question. The "
    "key holder learns the same of keyed tags, and neither it nor the coordinator sees an identifier.",
    "The key holder is the dealer. Together with any one site it would learn every row. Together with the coordinator "
    "it would learn all the moments, and could in time solve them for rows.",
    "The coordinator must hold no rows, and must keep the moments from the sites. With the moments and its own "
    "columns, a site could name other sites' cases.",
    "If two sites' measurements agree for all but a few patients, the question is refused. But the coordinator finds "
    "that out from the covariance, which shows those patients' values.",
    "Every party must follow the protocol. One that deviates could learn rows, or change the result unnoticed.",
)
_BLURRED_LINKING = (
    "Moments are blurred: each patient has a secret weight, which only the key holder knows. That is "
    "no guarantee, and is not differential privacy."
)
_EXACT_LINKING = (
    "Moments and results are exact. Two of them whose rows differ by a few patients give those patients' values. And a "
    "site that sees an exact result could solve it, with its own columns, for the cases of another site's rare outcome."
)


class _StoredSection(StoredSettings):
    rules: StoredRules
    columns: dict[str, Columns]
    schema: dict[str, Column]
    link: str | None = None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Study(BaseStudy):
    """The agreement that every party approves: who takes part, what may be summed, and how.

    A study with `columns` is a study of tables. Any other is a study of arrays.

    Args:
        sites: Each site's public keys.
        coordinator: The public keys of the party that asks the questions and receives the totals.
        key_holder: For Paillier and CKKS, the public keys of the party that decrypts. For linked tables, of the dealer.
        backend: A backend's name, or a backend with options from `load_backend`.
        statistics: The names of the statistics that may be asked for, each with its `Encoding`. The default is
            "values" alone.
        min_contributors: The floor for privacy: no number is released unless this many sites add to it.
        min_sites: How many sites must be present for a sum to finish. Lower it from all sites, the default, to allow
            dropouts. It cannot be below `min_contributors`.
        max_sums: The query budget: the most sums to which a site contributes. The default here is no limit.
            `causal_study` and the command line set one.
        max_message_bytes: The size of the largest message that a party sends or reads.
        columns: For tables, the columns that each site holds, by the site's name.
        rules: For tables, the disclosure rules.
        schema: For tables, each column's kind, levels, unit and bounds.
        versions: The version of each `Statistic` that is past version 1. A site with another version does not answer.
        models: Sum trained models at 8 bytes per parameter, and count only sites that have examples towards
            `min_contributors`.
        privacy: Make every sum differentially private, within this budget. The noise takes the place of `rules`.
        link: For linked tables, where each site has other columns of the same patients: the identifier's column.
    """

    columns: Mapping[str, Columns]
    rules: Rules
    schema: Schema
    link: str | None

    def __init__(
        self,
        sites: Iterable[PublicKeys],
        coordinator: PublicKeys,
        key_holder: PublicKeys | None = None,
        *,
        backend: str | Backend = "shamir",
        statistics: Mapping[str, Encoding] | None = None,
        min_contributors: int = 3,
        min_sites: int | None = None,
        max_sums: int | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        columns: Mapping[str, Sequence[str]] | None = None,
        rules: Rules = Rules(),  # noqa: B008
        schema: Mapping[str, Any] | None = None,
        versions: Mapping[str, int] | None = None,
        models: bool = False,
        privacy: Privacy | None = None,
        link: str | None = None,
    ) -> None:
        columns = columns or {}
        require("rules", rules, Rules)
        require("columns", columns, Mapping)
        held = {str(site): tuple(map(str, ordered("columns", names))) for site, names in columns.items()}
        schema = Schema(schema)
        if privacy is not None:
            require("privacy", privacy, Privacy)
            schema = schema.with_bounds(privacy.bounds)
        vars(self).update(columns=MappingProxyType(held), rules=rules, schema=schema, link=link)
        if link is not None:
            _check_can_link(link, held, privacy)
            # Every site must contribute. Two sites are safe here: a site's input is a random share, so subtracting
            # one input from a total reveals no data.
            min_contributors = len(held)
        super().__init__(
            sites,
            coordinator,
            key_holder,
            backend=backend,
            statistics=statistics,
            min_contributors=min_contributors,
            min_sites=min_sites,
            max_sums=max_sums,
            max_message_bytes=max_message_bytes,
            versions=versions,
            models=models,
            privacy=privacy,
        )
        self._check_columns()
        self._check_private_statistics()
        self._check_linking()

    @staticmethod
    def of(study: BaseStudy) -> Study:
        """Return any study as a `Study`. A plain `BaseStudy` becomes a study of arrays with the same hash."""
        return study if isinstance(study, Study) else Study.from_json(study.to_json())

    @property
    def is_blurred(self) -> bool:
        """Whether the totals are blurred. Sums of arrays never are, and a private study adds noise instead."""
        return bool(self.columns) and self.rules.blur and not self.privacy

    @cached_property
    def holding(self) -> Mapping[str, tuple[str, ...]]:
        """The sites that hold each column. The columns are in the order in which the study first lists them."""
        holding: dict[str, list[str]] = {}
        for site in self.site_names:
            for name in self.columns.get(site, ()):
                holding.setdefault(name, []).append(site)
        return {name: tuple(sites) for name, sites in holding.items()}

    def _check_columns(self) -> None:
        names = [name for held in self.columns.values() for name in held]
        for declared in self.schema:
            if key(declared) not in map(key, names):
                raise StudyError(f"the schema declares an {unknown('column', declared, names)}")
        if not self.columns:
            return
        if set(self.columns) != set(self.site_names):
            raise StudyError("columns must list the columns of every site by its name, and of no other party")
        for site, held in self.columns.items():
            if twice := repeated(held):
                raise StudyError(f"the columns of site {site!r} must be distinct; list {quoted(twice)} only once")
        if self.min_sites < len(self.sites):
            # If a site were absent, some cells would have fewer contributors than the study's columns promise.
            raise StudyError("a study of tables needs every site in every sum; leave " + setting("min_sites") + " out")

    def _check_private_statistics(self) -> None:
        if not self.privacy:
            if noisy := [name for name in self.statistics if name in PRIVATE_STATISTICS]:
                raise StudyError(
                    f"the statistic {quoted(noisy)} is for a private study, and this one adds no noise; leave it out"
                )
            return
        exact = [name for name in self.statistics if name not in PRIVATE_STATISTICS]
        if self.columns and exact:
            raise StudyError(f"the statistic {quoted(exact)} cannot be private yet; leave it out", "not-allowed")
        self.schema.check_bounded(self.holding)

    def _check_linking(self) -> None:
        if self.link and self.backend.audience != Backend.audience:
            raise StudyError(
                f"the {self.backend.name} backend shows its totals to {self.backend.audience}, but only the "
                "coordinator may see the moments of linked tables; use another backend, such as shamir"
            )
        misplaced = [name for name in self.statistics if (name in LINKED_STATISTICS) != bool(self.link)]
        if misplaced:
            kind = "linked tables" if self.link else "tables that are not linked"
            raise StudyError(f"the statistic {quoted(misplaced)} is not for {kind}; leave it out", "not-allowed")

    # The protocol's hooks

    @property
    def has_dealer(self) -> bool:
        return bool(self.link)

    def is_prepared(self, statistic: str) -> bool:
        return bool(self.link) and statistic != MOMENTS

    def proof_kind(self, statistic: str) -> ProofKind | None:
        if not self.columns or statistic not in OPENING_STATISTICS:
            return None
        return ProofKind.MASKED_INPUT if statistic == FLOW else ProofKind.MAC

    @property
    def questions_state_cost(self) -> bool:
        return bool(self.columns)

    @property
    def refusals(self) -> Mapping[str, str]:
        reasons = {**super().refusals, **TABLE_REFUSALS}
        if self.columns:
            reasons[DATA_CHANGED] = "its table has changed since this analysis began; run the analysis again"
        return reasons

    def limits_of_totals(self) -> list[str]:
        if not self.columns:
            return super().limits_of_totals()
        if self.privacy:
            most = "one row" if self.privacy.most_rows == 1 else f"{self.privacy.most_rows} rows"
            return [
                f"The guarantee covers a patient's rows at one site together, and they count as at most {most}. It is "
                "weaker for someone who has rows at several sites, or several rows in a table without an identifier."
            ]
        if self.link:
            return [*_TRUST_IN_LINKING, _BLURRED_LINKING if self.is_blurred else _EXACT_LINKING]
        if self.is_blurred:
            return [BLURRED]
        return [_EXACT_TABLES, *super().limits_of_totals()]

    def _settle_privacy(self, privacy: Privacy, backend: Backend, sites: int) -> Privacy:
        return privacy.settled(backend, sites, bool(self.columns))

    def _section(self) -> Section:
        rules_in_file = self._loaded_section["rules"] if self._loaded_section else None
        rules = stored_rules(self.rules, bool(self.columns), rules_in_file)
        version = NEWEST_VERSION if self.columns else EMPTY_SECTION.version
        fields: dict[str, Any] = {"rules": rules, "columns": dict(self.columns), "schema": dict(self.schema)}
        if self.link:
            fields["link"] = self.link
        return Section(version, msgspec.to_builtins(fields))

    @classmethod
    def _arguments_from_section(cls, fields: dict[str, Any]) -> dict[str, Any]:
        stored = msgspec.convert(fields, _StoredSection)
        return {
            "rules": stored.rules.to_rules(),
            "columns": stored.columns,
            "schema": stored.schema,
            "link": stored.link,
        }


def _check_can_link(link: str, columns: Mapping[str, Columns], privacy: Privacy | None) -> None:
    if not (isinstance(link, str) and link.strip()):
        raise StudyError(option("link") + f" takes the name of the identifier's column, not {link!r}")
    if not 2 <= len(columns) <= _MOST_LINKED_SITES:
        raise StudyError(
            f"linking takes the tables of 2 to {_MOST_LINKED_SITES} sites, not {len(columns)}; give one table for each "
            "site, each with other columns of the same patients"
        )
    if privacy is not None:
        raise StudyError("linked tables cannot be private yet; leave the privacy budget out", "not-allowed")
    sites_with: dict[str, list[str]] = {}
    for site, names in columns.items():
        for name in names:
            sites_with.setdefault(name, []).append(site)
    for name, sites in sites_with.items():
        if key(name) == key(link):
            raise StudyError(f"{name!r} links the tables, and cannot be analysed; leave it out of the columns")
        if len(set(sites)) > 1:
            raise StudyError(
                f"the sites {quoted(sites)} each have a column {name!r}, but in linked tables each column comes from "
                "one site; remove or rename it at the others, or leave it out"
            )


def is_of_tables(study: BaseStudy) -> TypeGuard[Study]:
    return isinstance(study, Study) and bool(study.columns)
