"""A question: the coordinator's description of one sum. Every request carries it, and every envelope its hash."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from securefed.arithmetic.encoding import Encoding
from securefed.arithmetic.nested import MAX_VALUES, Layout, size_of, sizes_of
from securefed.backends import Job
from securefed.errors import InputError
from securefed.privacy.mechanism import LEAST_COST, Mechanism
from securefed.protocol.study import BaseStudy
from securefed.protocol.trained_models import LEAST_CONSTANT, WIDE, Index, Marks

RUN_BYTES = 16
RESTS_ON = "securefed.rests_on"
"""The parameter that names an earlier total on which the question depends. The sites are sent proof of that total."""
COST = "cost"
"""The parameter that says how much of the privacy budget the question takes, if `study.questions_state_cost`."""


@dataclass(frozen=True)
class Vector:
    """The arrays of an input that share one encoding, and so are laid end to end and summed as one vector."""

    encoding: Encoding
    arrays: Sequence[int]
    """The positions of those arrays in the question's layout."""
    length: int

    def span(self, part: int, parts: int) -> range:
        """Return the positions that fall into one part, when the vector is cut into `parts` nearly equal parts."""
        return range(self.length * part // parts, self.length * (part + 1) // parts)


class Question(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Asks every site for a named statistic, of which the coordinator will get the sum.

    A *run* is a series of sums that must all have the same contributors. A long input is sent in several *parts*,
    each of which is asked for by a question that differs only in `part`.
    """

    run: Annotated[bytes, msgspec.Meta(min_length=RUN_BYTES, max_length=RUN_BYTES)]
    """The run's random name."""
    number: Annotated[int, msgspec.Meta(ge=1)]
    """Counts the sums of the run. A site answers each number once, which stops replays."""
    statistic: str
    params: dict[str, Any]
    layout: Layout
    """The shapes of the arrays that each site must give, and how they are nested."""
    weighted: bool
    salt: bytes = b""
    """Random bytes that make the masks new, even if a coordinator restored from a backup reuses a number."""
    invited: tuple[str, ...] = ()
    """The sites that are asked for an input. Empty if all sites are."""
    marks: Marks = Marks()
    parts: Annotated[int, msgspec.Meta(ge=1, le=MAX_VALUES)] = 1
    part: Index = 0
    repeats: Index = 0
    """If a site dropped out between two parts: the number of the question whose answer the others must send again."""
    is_resumed: bool = False
    """Whether this replaces a question that an upgrade interrupted. That question's total may have been opened."""

    def hash(self) -> bytes:
        return hashlib.sha256(packed(self)).digest()

    @property
    def is_new(self) -> bool:
        """Whether a site must compute a new answer, rather than send a part of an answer that it has stored."""
        return self.part == 0 and self.repeats == 0

    @property
    def is_last_part(self) -> bool:
        return self.part + 1 == self.parts

    def name_of_part(self, part: int) -> bytes:
        """Return the key under which a site stores one part of its answer until that part is asked for."""
        original_number = self.repeats or self.number
        asked = self.run, original_number, self.statistic, self.params, self.layout, self.weighted
        return hashlib.sha256(packed((*asked, self.invited, self.marks, self.parts, part))).digest()

    def content(self, study: BaseStudy) -> bytes:
        """Return what is asked, without the run and number, so that asking the same again gives the same bytes."""
        params = {name: value for name, value in self.params.items() if name != RESTS_ON}
        return study.hash + packed((self.statistic, params, self.layout, self.weighted))

    def asked(self, study: BaseStudy) -> tuple[str, ...]:
        """Return the sites that are asked for an input."""
        return self.invited or study.site_names

    def is_checked(self, study: BaseStudy) -> bool:
        """Say whether the sites send proofs with their inputs, so that they can check the total later."""
        return study.proof_kind(self.statistic) is not None

    @property
    def rests_on(self) -> str:
        """The name of the earlier total on which this question depends, or "" if there is none."""
        return str(self.params.get(RESTS_ON, ""))

    def cost(self, study: BaseStudy) -> float:
        """Return what the question takes from a private study's budget. Raise if it cannot be answered privately."""
        assert study.privacy is not None
        study.check_allows(self.statistic)
        if self.weighted or self.marks != Marks():
            raise InputError(
                f"a sum with {'weights' if self.weighted else 'constants'} cannot be private yet; put what is to be "
                "summed into the input itself, and allow for it in the sensitivity",
                "not-allowed",
            )
        cost = self.params.get(COST) if study.questions_state_cost else study.privacy.share
        if not (isinstance(cost, float) and LEAST_COST <= cost < math.inf):
            raise InputError(
                "a question in this private study must state its cost: how much of the privacy budget it takes, as a "
                f"positive float in the parameter {COST!r}",
                "not-allowed",
            )
        return cost

    def mechanism(self, study: BaseStudy) -> Mechanism | None:
        """Return the noise that each site adds, or None if the study is not private.

        A study that states no sensitivity allows only statistics that are scaled to a sensitivity of 1.
        """
        privacy = study.privacy
        if privacy is None:
            return None
        honest_sites = privacy.honest(study.min_sites)
        return Mechanism(privacy.sensitivity or 1, self.cost(study), honest_sites, size_of(self.layout))

    def vectors(self, study: BaseStudy) -> list[Vector]:
        """Return the vector of ordinary values and then, if a model has any, the vector of its wide arrays."""
        sizes, wide = sizes_of(self.layout), set(self.marks.wide)
        ordinary = [index for index in range(len(sizes)) if index not in wide]
        groups = [(study.encoding(self.statistic), ordinary)]
        if wide:
            groups.append((WIDE, sorted(wide)))
        return [Vector(encoding, arrays, sum(sizes[index] for index in arrays)) for encoding, arrays in groups]

    def encodings(self, study: BaseStudy) -> list[Encoding]:
        """Return the encoding of each job, in the order of `jobs`."""
        encodings = [study.encoding(self.statistic)]
        if self.weighted:
            encodings.append(_weight_encoding(encodings[0]))
        if self.marks.wide:
            encodings.append(WIDE)
        return encodings

    def jobs(self, study: BaseStudy) -> list[Job]:
        """Return what the backend sums for this part: the values, then any weight, then any wide arrays."""
        lengths = [len(vector.span(self.part, self.parts)) for vector in self.vectors(study)]
        if self.weighted:
            lengths.insert(1, 1)
        encodings = self.encodings(study)
        return [study.job(encoding, length, self.invited) for encoding, length in zip(encodings, lengths, strict=True)]

    def is_well_formed(self, study: BaseStudy) -> bool:
        """Say whether the fields fit each other and the study. No party takes the coordinator's word for that."""
        size, array_count, marks = size_of(self.layout), len(sizes_of(self.layout)), self.marks
        if size > MAX_VALUES or not self.part < self.parts <= max(size, 1):
            return False
        if self.parts > 1 and self.is_checked(study):
            return False
        if self.invited != study.in_order(self.invited) or len(self.asked(study)) < study.min_sites:
            return False
        if marks.wide and not study.models:
            return False
        marked_arrays = (*marks.wide, *(constant.array for constant in marks.constants))
        if any(index >= array_count for index in marked_arrays):
            return False
        return all(abs(constant.value) >= LEAST_CONSTANT for constant in marks.constants)


@lru_cache(maxsize=64)
def _weight_encoding(values: Encoding) -> Encoding:
    """Return a very fine encoding for the weights. On the values' own grid they could be rounded, biasing the mean."""
    return Encoding(max(values.bound, 2.0**64), min(values.resolution, 2.0**-128))


def packed(content: object) -> bytes:
    """Return the MessagePack form of something that is to be hashed, compared or stored."""
    return msgspec.msgpack.encode(content)


def plain_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return parameters as a site will read them, with lists for tuples and arrays, so that both ends compare alike."""
    try:
        data = msgspec.msgpack.encode(params, enc_hook=lambda numpy_value: numpy_value.tolist())
        return msgspec.msgpack.decode(data, type=dict[str, Any])
    except (AttributeError, TypeError, OverflowError, ValueError, RecursionError, msgspec.MsgspecError):
        raise InputError("params must be a dict of plain numbers, text and lists") from None
