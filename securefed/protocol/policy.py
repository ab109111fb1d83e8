"""Whether a site may answer a question, given its budget and all that it has answered.

The rules on what a table's totals may show are in `disclosure/`. The functions below `Policy` need facts that no
single site has. The coordinator applies them first, and the sites or holders again.
"""

from __future__ import annotations

import hashlib
import hmac
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.integers import Buffer, Integers
from securefed.arithmetic.nested import size_of
from securefed.errors import CohortError, InputError, quoted
from securefed.option_text import Advice, option, setting
from securefed.protocol.answer import Answer
from securefed.protocol.evidence import CheckedTotal
from securefed.protocol.history import Charge, Columns, History
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.messages import NO_EXAMPLES, OPENING_STATISTICS, REFUSALS, Question, packed
from securefed.protocol.study import Study

_log = logging.getLogger("securefed")

ALLOW_ANOTHER = Advice("approve the study with ") + Advice("new_cohort=True", "--new-cohort") + " to allow it"
_SEALED_AS = b"securefed exact numbers"


@dataclass(frozen=True)
class Basis:
    """Digests of the data from which a site answers, by which it recognises them again. See `Charge`."""

    data: bytes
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

    Attributes:
        checked_total: The earlier total on which the present question rests, once the site has verified it.
    """

    def __init__(
        self,
        study: Study,
        keys: PrivateKeys,
        history: History | None = None,
        may_change_cohort: bool = False,
    ) -> None:
        self.study, self._keys = study, keys
        self.checked_total: CheckedTotal | None = None
        self._history, self._may_change_cohort = history, may_change_cohort
        self._table_cohort, self._exact_numbers = dict[str, str](), tuple[bytes, ...]()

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
        charge = self.outline(question)
        if history is None:
            self._check_budget(uploads)
            charge.sums = 1
            return charge, compute()

        charge.question = self.digest(question.content(study))
        # With an open cohort, the same numbers could go into another total.
        released = history.answers.get(charge.question, set()) if charge.cohort else set()
        is_paid_for = self._was_interrupted(question, charge)
        # Arrays must also be the same as before. Tables cannot be compared, since the earlier release digested them
        # in another way.
        if is_paid_for and history.interrupted and not study.columns:
            is_paid_for = history.interrupted.data == self._data_digest(basis())
        if not (released or is_paid_for):
            self._check_budget(history.spent[study.hash])
        if not (data := basis()).is_update:
            self._check_data(charge, data, history, is_paid_for)
        charge.answer = self.digest_of(answer := compute())
        charge.table_cohort, charge.exact_numbers = self._table_cohort, self._exact_numbers
        if data.is_update:
            self._note_update(charge, basis(), history)
        if charge.answer not in released and not is_paid_for:
            self._check_budget(history.spent[self.study.hash])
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
            charge.sums = self._price(question) * (released is None and not self._was_interrupted(question, charge))
        else:
            charge.answer = self.digest_of(total)
            charge.sums = self._price(question) * (bool(released) and charge.answer not in (released or ()))
        return charge

    def outline(self, question: Question) -> Charge:
        """Return what a record says of a question, whether or not it is answered."""
        return Charge(
            study=self.study.hash,
            statistic=question.statistic,
            numbers=size_of(question.layout),
            columns=question.columns,
            cohort=self._cohort(),
            run=question.run,
        )

    def check_holders(self, counts: NDArray[np.intp]) -> None:
        """Take the number of sites behind each cell."""
        if not has_enough_holders(self.study, counts):
            raise InputError("a cell has fewer sites than " + setting("min_contributors"), "too-few-holders")

    def check_examples_as_before(self, task: str, has_examples: bool, remembered: Mapping[str, bool]) -> None:
        """A site whose examples go, or come, would change the totals by its own count and update.

        `remembered` is what a site without a history knows of its earlier rounds.
        """
        earlier = self._history.had_examples.get(self.study.hash, {}) if self._history else remembered
        if earlier.get(task, has_examples) == has_examples or self._may_change_cohort:
            return
        if not has_examples:
            raise InputError(REFUSALS[NO_EXAMPLES], NO_EXAMPLES)
        if self.study.min_sites == len(self.study.sites):  # elsewhere it is like a site that was absent
            raise InputError(REFUSALS["new-examples"], "new-examples")

    def earlier_cohort(self) -> Mapping[str, str]:
        """Return the sites and weightings with which the site's table must be summed again."""
        return self._history.table_cohort if self._history and not self._may_change_cohort else {}

    def earlier_exact_numbers(self) -> list[bytes]:
        sealed = self._history.exact_numbers if self._history else []
        return [self._keys.signer.open(record, _SEALED_AS) for record in sealed]

    def remember(self, cohort: Mapping[str, str], exact_numbers: Iterable[bytes]) -> None:
        """Have the ledger record these with the answer that is being made from a table."""
        if self._history is not None:
            known = self._history.table_cohort
            self._table_cohort = {what: sites for what, sites in cohort.items() if known.get(what) != sites}
            self._exact_numbers = tuple(self._keys.public.verifier.seal(record, _SEALED_AS) for record in exact_numbers)

    def largest_releases(self, statistic: str) -> Mapping[Columns, int]:
        return self._history.largest.get((self.study.hash, statistic), {}) if self._history else {}

    def earlier_equations(self, question: Question, statistics: Iterable[str]) -> Mapping[Columns, int]:
        """Count the numbers of these statistics that the study has released, unless this question adds none."""
        if self._history is None or self.digest(question.content(self.study)) in self._history.answers:
            return {}
        return sum((self._history.numbers.get((self.study.hash, name), Counter()) for name in statistics), Counter())

    def digest(self, *parts: Buffer) -> bytes:
        """Keyed, so that whoever reads a ledger cannot test a guess at the data."""
        return self._digest(parts)

    def digest_of(self, answer: Iterable[Integers]) -> bytes:
        return self._digest(part.to_buffer() for part in answer)

    def _digest(self, parts: Iterable[Buffer]) -> bytes:
        digests = [hashlib.sha256(part).digest() for part in parts]
        return hmac.digest(self._keys.identity, packed(["securefed digest", *digests]), "sha256")[:16]

    def _price(self, question: Question) -> int:
        """The opening sums cost no budget, so that a refusal by the rules costs none."""
        return int(not (self.study.columns and question.statistic in OPENING_STATISTICS))

    def _check_budget(self, spent: int) -> None:
        if self.study.max_sums is not None and spent >= self.study.max_sums:
            raise InputError(f"the study's budget of max_sums={self.study.max_sums} is spent", "budget")

    def _was_interrupted(self, question: Question, charge: Charge) -> bool:
        """Say whether this is the statistic whose sum was under way at an upgrade, among the same sites.

        Where sites may be absent it must be resumed in the same run. A quorum then confirms the contributors, and any
        quorum includes a holder who would remember having opened another list.
        """
        earlier = self._history.interrupted if self._history else None
        if earlier is None or (earlier.statistic, earlier.cohort) != (charge.statistic, charge.cohort):
            return False
        return bool(charge.cohort) or (question.is_resumed and earlier.run == charge.run)

    def _check_data(self, charge: Charge, basis: Basis, history: History, is_repeat: bool) -> None:
        charge.data = self._data_digest(basis)
        if basis.is_fixed and history.first_of_run.get(charge.run, charge).data != charge.data:
            raise data_changed()
        charge.parts = tuple(map(self.digest, basis.parts))
        if basis.weighted:
            charge.weighted = self.digest(basis.weighted[0]), self.digest(*basis.weighted)
        # A table comes under the rule of one cohort.
        if not (self._may_change_cohort or self.study.columns or is_repeat):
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
        for data in (charge.data, *charge.parts):
            earlier = list(history.cohorts.get((charge.statistic, data), {}).items())
            # Once a change of cohort was approved, the new one stands.
            for cohort, time in earlier[-1:]:
                if cohort != charge.cohort or not cohort:
                    raise InputError(
                        f"{charge.statistic!r} was answered on the same data at {time} with another cohort "
                        f"({quoted(cohort) or 'an open one'}); " + ALLOW_ANOTHER,
                        "other-cohort",
                    )
        values, weight = charge.weighted or (b"", b"")
        if history.weights.get(values, weight) != weight:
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
