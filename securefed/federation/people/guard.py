"""The rules on which rows an answer may use, given those that earlier answers used."""

import hmac
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from securefed.advice import Advice, option
from securefed.crypto.keyed import keyed_digests
from securefed.errors import InputError
from securefed.federation.history import History
from securefed.federation.keys import PrivateKeys
from securefed.federation.messages import packed
from securefed.federation.people.memory import Flags, learn, recall
from securefed.federation.people.recognising import DigestedTable, Digests
from securefed.federation.study import Study
from securefed.names import key

ALLOW_ANOTHER = Advice("approve the study with ") + Advice("new_cohort=True", "--new-cohort") + " to allow it"

_SEALED_AS = b"securefed people"
_STUDY_SITES = "sites"


@dataclass(frozen=True, repr=False)
class RowRequest:
    """What a question wants of a site's table."""

    row_hashes: Digests
    identifier_hashes: Digests
    """0 where there is none."""
    columns: Mapping[str, NDArray[np.float64]]
    """The whole table, with NaN for each gap."""
    unread: Mapping[str, NDArray[np.float64]]
    """Other columns of the file, which only help to recognise its people."""
    wanted: Flags
    """The rows that are complete in the question's columns."""
    cohorts: Mapping[str, Sequence[str]]
    """For each of the question's columns that this site holds, the sites that add to it."""
    weighting: tuple[str, str]
    """The statistic, and how it weights the sites if it has a choice."""
    trimmed: Flags | None = None
    """The strays, if the question has them set aside."""
    order: int = 0
    """The most columns that the statistic multiplies, or 0 if it is not known to multiply any."""


class RowGuard:
    """Applies the rule of close rows, and the cohort guard person by person.

    Attributes:
        other_orders: By column, the highest order of the products in which the strays that are now trimmed were once
            summed; or, without trimming, in which the chosen people were summed with it. Empty if both are allowed.
    """

    def __init__(self, study: Study, keys: PrivateKeys, history: History, may_change_cohort: bool) -> None:
        self._study, self._keys, self._may_change_cohort = study, keys, may_change_cohort
        while history.sealed:
            learn(history.memories, keys.signer.open(history.sealed[0], _SEALED_AS))
            del history.sealed[0]
        self._memories, self._changes, self.other_orders = history.memories, list[bytes](), dict[str, int]()

    def choose_in_turn(self, requests: Sequence[RowRequest]) -> tuple[list[Flags], tuple[bytes, ...]]:
        """Return the rows to use, and the sealed changes to the memory that the ledger must record with the answer.

        Later requests get some of the first one's rows, and must not come close to each other either.
        """
        chosen, changes = list[Flags](), list(filter(None, self._changes))
        if len(requests) > 1:
            self._memories = deepcopy(self._memories)  # the site's own learns only of answers that are given
        for request in requests:
            used, more = self._choose(replace(request, wanted=request.wanted & chosen[0]) if chosen else request)
            for change in more if len(requests) > 1 else ():
                learn(self._memories, change)
            chosen.append(used)
            changes += more
        return chosen, tuple(self._keys.public.verifier.seal(change, _SEALED_AS) for change in changes)

    def _choose(self, request: RowRequest) -> tuple[Flags, list[bytes]]:
        rules, circumstances = self._study.rules, self._circumstances(request)
        recalls = recall(self._memories, self._digested(request), [key(name) for name in request.cohorts])
        used, settled = request.wanted, 0
        for one in cycle(recalls) if rules.close_rows != "allow" else ():  # until none of them withholds more
            before, used = used, one.usable(used, rules.min_differing)
            if (settled := 1 + settled * bool((used == before).all())) == len(recalls):
                break
        if self._study.edition > 1 and not self._may_change_cohort:
            _refuse_another_combination([name for one in recalls for name in one.differing(used, circumstances)])
            people = used if request.trimmed is None else request.trimmed
            self.other_orders = {
                name: max(one.highest(people, _order_of(name, request.trimmed is None)) for one in recalls)
                for name in request.cohorts
            }
        if rules.close_rows == "refuse" and (used != request.wanted).any():
            raise InputError(
                f"rule of close rows: these differ from an earlier answer's by fewer than {rules.min_differing} "
                "people, whom subtracting would single out; agree on a study with " + option("close_rows", "withhold"),
                "few-differ",
            )
        peaks = {
            _order_of(name, request.trimmed is not None): request.order for name in request.cohorts if request.order
        }
        return used, list(filter(None, (one.changes(used, circumstances, peaks) for one in recalls)))

    def recall_first_ledger(self, request: RowRequest, cohorts: Collection[tuple[str, ...]]) -> None:
        """A ledger of version 1 shows only that this very table was used. That was with all its complete rows."""
        table, columns = self._digested(request), [key(name) for name in request.columns]
        if any((memory.recognise(table) >= 0).any() for memory in self._memories):
            return
        complete = np.asarray(~np.isnan(list(request.columns.values())).any(axis=0))
        sites = sorted({name for cohort in cohorts for name in cohort if " at " not in name})
        (first,) = recall(self._memories, table, columns)
        self._memories, self._changes = (
            [*self._memories],
            [first.changes(complete, {_STUDY_SITES: self._digest(sites)}, {})],
        )
        learn(self._memories, self._changes[0])

    def _digested(self, request: RowRequest) -> DigestedTable:
        def cells(name: str, values: NDArray[np.float64]) -> Digests:
            # In single precision, so that saving numbers with fewer digits is no change. Adding 0 turns -0.0 into 0.0.
            bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)
            bits[np.isnan(values)] = 2**32  # NaN has many spellings in bits
            return keyed_digests(self._key("column", name), bits)

        return DigestedTable(
            keyed_digests(self._key("row"), request.row_hashes),
            {key(name): cells(key(name), values) for name, values in {**request.unread, **request.columns}.items()},
            keyed_digests(self._key("identifier"), request.identifier_hashes) * (request.identifier_hashes != 0),
        )

    def _circumstances(self, request: RowRequest) -> dict[str, int]:
        """Whatever must be the same each time that a person is summed."""
        statistic, weighting = request.weighting
        return {
            _STUDY_SITES: self._digest(sorted(self._study.site_names)),
            **{f"sites of {key(name)}": self._digest(sorted(sites)) for name, sites in request.cohorts.items()},
            **({f"weighting of {statistic}": self._digest(weighting)} if weighting else {}),
        }

    def _digest(self, circumstance: object) -> int:
        return int.from_bytes(self._key("circumstance", circumstance)[:8]) | 1

    def _key(self, *purpose: object) -> bytes:
        return hmac.digest(self._keys.identity, packed(["securefed people", *purpose]), "sha256")


def _order_of(column: str, is_trimmed: bool) -> str:
    return f"order {'trimmed' if is_trimmed else 'untrimmed'} {key(column)}"


def _refuse_another_combination(differing: list[str]) -> None:
    if not differing:
        return
    if differing[0].startswith("weighting"):
        raise InputError(
            f"these people were summed before under another {differing[0]}, and the two totals together could give "
            "a site's own away; use the earlier weighting, or " + ALLOW_ANOTHER,
            "other-weights",
        )
    raise InputError(
        f"these people were summed before with another cohort (the {differing[0]} differ), and the two totals could "
        "be subtracted; " + ALLOW_ANOTHER,
        "other-cohort",
    )
