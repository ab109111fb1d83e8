"""Every rule on what may be released. `Rules` and the study hold their settings.

`Policy` has those that a site applies by itself, with `people/` for the rows of a table. The functions below it need
facts that no single site has. The coordinator applies them first, and the sites or holders again.
"""

from __future__ import annotations

import hashlib
import hmac
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from securefed.advice import option, setting
from securefed.errors import CohortError, InputError, quoted
from securefed.federation.answer import Answer
from securefed.federation.history import Charge, Columns, History
from securefed.federation.keys import PrivateKeys
from securefed.federation.layout import size_of
from securefed.federation.messages import Question, packed
from securefed.federation.people.guard import ALLOW_ANOTHER, RowGuard, RowRequest
from securefed.federation.study import Study
from securefed.integers import Buffer, Integers

_log = logging.getLogger("securefed")

COUNTS = "counts"
"""The statistic that opens an analysis of tables. It costs no budget, so that a refusal by the rules costs none."""


@dataclass(frozen=True)
class Basis:
    """Digests of the data from which a site answers, by which it recognises them again. See `Charge`."""

    data: bytes
    contents: bytes = b""
    is_fixed: bool = True
    """Whether they must stay the same through a run. Offered values are new for each sum."""
    parts: tuple[bytes, ...] = ()
    weighted: tuple[bytes, bytes] | None = None
    is_update: bool = False
    """See `Update`."""


class Policy:
    """Decides whether one site may answer a question, given all that it has answered.

    Args:
        history: From the site's ledger. Without one, a site knows only how often it has answered.
        may_change_cohort: The operator allows the same data to be summed among other sites, or with another weight.
        compares_parts: Also recognise data by their columns and offered values by themselves. Approvals from before
            that rule lack it.
        account: The hash under which the ledger counts the study's budget, if not the study's own.
    """

    def __init__(
        self,
        study: Study,
        keys: PrivateKeys,
        history: History | None = None,
        may_change_cohort: bool = False,
        compares_parts: bool = True,
        account: bytes | None = None,
    ) -> None:
        self.study, self._keys, self._account = study, keys, account or study.hash
        self._history, self._may_change_cohort = history, may_change_cohort
        self._compares_parts, self._people = compares_parts, tuple[bytes, ...]()

    def charge(
        self,
        question: Question,
        uploads: int,
        basis: Callable[[], Basis],
        compute: Callable[[], Answer],
        cost_so_far: float = 0,
    ) -> tuple[Charge, Answer]:
        """Return the answer and its charge, or raise. The data are read only once the question itself has passed.

        `uploads` and `cost_so_far` are what a site without a history has spent.
        """
        study, history = self.study, self._history
        study.encoding(question.statistic)
        if question.columns and study.edition == 1:
            raise InputError("the study does not let a question choose its columns", "not-allowed")
        charge = self.outline(question)
        if history is None:
            self._check_budget(uploads)
            charge.sums = 1
            return charge, compute()

        charge.question = self.digest(question.content(study))
        # With an open cohort, the same numbers could go into another total.
        released = history.answers.get(charge.question, set()) if charge.cohort else set()
        if not released:
            self._check_budget(history.spent[self._account])
        if not (data := basis()).is_update:
            self._check_data(charge, data, history)
        charge.answer, charge.people = self.digest_of(answer := compute()), self._people
        if data.is_update:
            self._note_update(charge, basis(), history)
        if charge.answer not in released:
            self._check_budget(history.spent[self._account])
            charge.sums = self._price(question)
        return charge, answer

    def estimate(self, question: Question, total: Iterable[Integers] | None) -> Charge:
        """Return what the sites charged, as the coordinator reckons it when it asks and again when it has the total.

        A new question costs a sum. An old one costs another if its total is new, for then some site's answer was.
        """
        charge, history = self.outline(question), self._history or History()
        charge.question = self.digest(question.content(self.study))
        released = history.answers.get(charge.question) if charge.cohort else None
        if total is None:
            charge.sums = self._price(question) * (released is None)
        else:
            charge.answer = self.digest_of(total)
            charge.sums = self._price(question) * (bool(released) and charge.answer not in (released or ()))
        return charge

    def outline(self, question: Question) -> Charge:
        """Return what a record says of a question, whether or not it is answered."""
        return Charge(
            study=self._account,
            statistic=question.statistic,
            numbers=size_of(question.layout),
            columns=question.columns,
            cohort=self._cohort(),
            run=question.run,
        )

    def sits_out(self, count: int) -> bool:
        """Take how many rows the site has for a question."""
        return count < self.study.rules.min_rows and self.study.rules.small_sites == "sit out"

    def check_rows(self, count: int, columns: Sequence[str], withheld: int = 0) -> None:
        if count < (least := self.study.rules.min_rows) <= count + withheld:
            raise InputError(
                f"rule of close rows: site {self._keys.name!r} would have to withhold {withheld:,} of its "
                f"{count + withheld:,} complete rows of {quoted(columns)}; use columns with fewer gaps, or "
                + option("close_rows", "allow"),
                "few-differ",
            )
        if count < least:
            raise InputError(
                f"rule of rows per site: site {self._keys.name!r} has fewer than {least} complete rows of "
                f"{quoted(columns)}; leave the site out, "
                + (
                    "let it sit out with " + option("small_sites", "sit-out") + ", "
                    if self.study.rules.small_sites == "refuse"
                    else ""
                )
                + "or lower "
                + setting("min_rows"),
                "too-few-rows",
            )

    def check_holders(self, counts: NDArray[np.intp]) -> None:
        """Take the number of sites behind each cell."""
        if not has_enough_holders(self.study, counts):
            raise InputError("a cell has fewer sites than " + setting("min_contributors"), "too-few-holders")

    def usable_rows(
        self, requests: Sequence[RowRequest], basis: Callable[[], Basis]
    ) -> tuple[list[NDArray[np.bool_]], Mapping[str, int]]:
        """Mark the rows that each part of an answer may use, or raise. The charge then remembers them.

        Also return `RowGuard.other_orders`.
        """
        if (history := self._history) is None:
            return [request.wanted for request in requests], {}
        guard = RowGuard(self.study, self._keys, history, self._may_change_cohort)
        if (data := self._data_digest(basis())) in history.unremembered:
            guard.recall_first_ledger(
                requests[0], {cohort for (_, of), known in history.cohorts.items() if of == data for cohort in known}
            )
        used, self._people = guard.choose_in_turn(requests)
        return used, guard.other_orders

    def largest_releases(self, statistic: str) -> Mapping[Columns, int]:
        return self._history.largest.get((self._account, statistic), {}) if self._history else {}

    def earlier_equations(self, question: Question, statistics: Iterable[str]) -> Mapping[Columns, int]:
        """Count the numbers of these statistics that the study has released, unless this question adds none."""
        if self._history is None or self.digest(question.content(self.study)) in self._history.answers:
            return {}
        return sum((self._history.numbers.get((self._account, name), Counter()) for name in statistics), Counter())

    def digest(self, *parts: Buffer) -> bytes:
        """Keyed, so that whoever reads a ledger cannot test a guess at the data."""
        return self._digest(parts)

    def digest_of(self, answer: Iterable[Integers]) -> bytes:
        return self._digest(part.to_buffer() for part in answer)

    def _digest(self, parts: Iterable[Buffer]) -> bytes:
        digests = [hashlib.sha256(part).digest() for part in parts]
        return hmac.digest(self._keys.identity, packed(["securefed digest", *digests]), "sha256")[:16]

    def _price(self, question: Question) -> int:
        return int(self.study.edition == 1 or question.statistic != COUNTS)

    def _check_budget(self, spent: int) -> None:
        if self.study.max_sums is not None and spent >= self.study.max_sums:
            raise InputError(f"the study's budget of max_sums={self.study.max_sums} is spent", "budget")

    def _check_data(self, charge: Charge, basis: Basis, history: History) -> None:
        charge.data, charge.contents = self._data_digest(basis), basis.contents and self.digest(basis.contents)
        first = history.first_of_run.get(charge.run, charge)
        # Ledgers of version 1 hold no digest of the contents.
        if basis.is_fixed and (first.data != charge.data or first.contents not in (b"", charge.contents)):
            raise data_changed()
        charge.parts = tuple(map(self.digest, basis.parts))
        if basis.weighted:
            charge.weighted = self.digest(basis.weighted[0]), self.digest(*basis.weighted)
        if not self._may_change_cohort:
            self._check_combination(charge, history)

    def _note_update(self, charge: Charge, basis: Basis, history: History) -> None:
        charge.data = self._data_digest(basis)
        earlier = history.cohorts.get((charge.statistic, charge.data), {})
        if basis.data and earlier and (not charge.cohort or charge.cohort not in earlier):
            _log.warning(
                "%r sends the same update as before. If the other sites do too and one is missing, the difference of "
                "the two means shows that site's update",
                self._keys.name,
            )

    def _check_combination(self, charge: Charge, history: History) -> None:
        """Refuse the same data in another total than before, from which the earlier one could be subtracted."""
        for data in (charge.data, *(charge.parts if self._compares_parts else ())):
            earlier = list(history.cohorts.get((charge.statistic, data), {}).items())
            # Once a change of cohort was approved, the new one stands. Older approvals go by every cohort so far.
            for cohort, time in earlier[-1:] if self._compares_parts else earlier:
                if cohort != charge.cohort or not cohort:
                    raise InputError(
                        f"{charge.statistic!r} was answered on the same data at {time} with another cohort "
                        f"({quoted(cohort) or 'an open one'}); " + ALLOW_ANOTHER,
                        "other-cohort",
                    )
        values, weight = charge.weighted or (b"", b"")
        if self._compares_parts and history.weights.get(values, weight) != weight:
            raise InputError(
                "the same values were summed before with another weight; " + ALLOW_ANOTHER, "other-weights"
            )

    def _data_digest(self, basis: Basis) -> bytes:
        return hmac.digest(self._keys.identity, b"securefed data" + basis.data, "sha256")

    def _cohort(self) -> tuple[str, ...]:
        study = self.study
        everyone = sorted(study.site_names) if study.min_sites == len(study.sites) else []
        # A site that leaves one column out changes the cohort of that column's cells.
        partial = {name: sorted(study.holding[name]) for name in study.columns.get(self._keys.name, ())}
        return *everyone, *sorted(
            f"{name} at {' + '.join(sites)}" for name, sites in partial.items() if sites != everyone
        )


def data_changed() -> InputError:
    return InputError("the table has changed since this analysis began", "data-changed")


def check_cohort(study: Study, contributors: Sequence[str], earlier: Sequence[str] | None) -> None:
    """Refuse too few contributors, or other ones than `earlier` sums of the run had."""
    if len(contributors) < study.min_sites:
        missing = [site for site in study.site_names if site not in contributors]
        raise CohortError(
            f"too few sites: no input from {quoted(missing)}, and {study.min_sites} of {len(study.sites)} must "
            "contribute; ask again with every site's input, or lower min_sites"
        )
    if earlier is not None and (changed := set(earlier) ^ set(contributors)):
        raise CohortError(
            f"the contributors differ from those of this run's earlier sums by {quoted(sorted(changed))}, and the "
            "difference of two totals could give an input away; use the same sites, or start with new_run()"
        )


def check_examples(study: Study, contributors: Sequence[str], idle: Collection[str]) -> None:
    """Refuse a mean of models in which too few sites have any weight."""
    if idle and len(contributors) - len(idle) < study.min_contributors:
        raise CohortError(
            f"only {len(contributors) - len(idle)} of the sites that answered have examples, and min_contributors is "
            f"{study.min_contributors}, so the mean would show their own models; nothing is released"
        )


def has_enough_holders(study: Study, counts: NDArray[np.intp]) -> bool:
    return bool((counts >= study.min_contributors).all())


def check_contributors(study: Study, counts: NDArray[np.intp], name: Callable[[NDArray[np.bool_]], str]) -> None:
    """Take the number of sites behind each cell, and a way to name the cells that are short of them."""
    if not has_enough_holders(study, counts):
        least = study.min_contributors
        raise InputError(
            f"rule of contributors per cell: fewer than {least} sites hold {name(counts < least)}, so a sum would "
            "show their own statistics; leave those columns out, or allow it with "
            + option("min_contributors", int(counts.min())),
            "too-few-holders",
        )


def check_rare_values(study: Study, differing: dict[str, float]) -> None:
    """Take, by column, how many people differ from the commonest value at their site."""
    limit = study.rules.min_differing
    if rare := [name for name, count in differing.items() if count < limit]:
        raise InputError(
            f"rule of rare values: fewer than {limit} people differ from the rest of their site in {quoted(rare)}, "
            "and the sums could give their rows away; leave that out, or lower " + setting("min_differing"),
            "rare-values",
        )


def may_release(study: Study, numbers: int, values: float) -> bool:
    """Say whether so many numbers may be released from data that hold so many values."""
    return study.rules.max_release_ratio is None or numbers < study.rules.max_release_ratio * values


def check_release(study: Study, numbers: int, values: float, source: str) -> None:
    if not may_release(study, numbers, values):
        raise InputError(
            f"rule of released numbers: {numbers:,} would be released from {source}, enough to put the rows at "
            "risk; use fewer columns or more rows, or allow it with "
            + option("max_release_ratio", math.floor(100 * numbers / values + 1) / 100),
            "too-much",
        )
