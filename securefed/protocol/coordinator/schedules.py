"""The two flows of a sum, side by side: SecAgg's, and that of every other backend.

A long vector is cut into parts, so that memory beyond the inputs and the result stays bounded. The flows differ in when
those parts are opened, and in what the holders need for that.
"""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any

from msgspec.structs import replace

from securefed.arithmetic.nested import size_of
from securefed.protocol.coordinator.state import CoordinatorState, Tally
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy

PART_BYTES = 2**25
_ROUND_BYTES = 2**30  # the coordinator may have to hold every site's shares
_SHORTEST_PART = 1024
_ENVELOPE_BYTES = 130


class Schedule(ABC):
    def __init__(self, study: BaseStudy) -> None:
        self._study = study

    def count_parts(self, question: Question, part_bytes: int) -> int:
        study, jobs = self._study, question.jobs(self._study)
        fixed = sum(study.backend.upload_bytes(dataclasses.replace(job, length=0)) for job in jobs)
        growing = sum(map(study.backend.upload_bytes, jobs)) - fixed
        overhead = fixed + _ENVELOPE_BYTES * len(study.holders)
        # Half of what the limit on messages leaves is kept for an estimate that is low.
        largest = max(min(self._largest_part(part_bytes, overhead), (study.max_message_bytes - overhead) // 2), 1)
        return max(min(-(-growing // largest), size_of(question.layout) // _SHORTEST_PART), 1)

    @abstractmethod
    def _largest_part(self, part_bytes: int, overhead: int) -> int:
        """Return the bytes that a site should send at once, given those that it sends with even an empty part."""

    @abstractmethod
    def for_backend(self, summands: list[memoryview]) -> list[Any]:
        """Return one site's summands as `Backend.add` takes them."""

    @abstractmethod
    def for_holders(self, summed: list[bytes]) -> list[bytes]:
        """Return what the holders are sent of the added summands."""

    @abstractmethod
    def after_uploads(self, state: CoordinatorState, uploaded: Tally) -> Tally:
        """Return the part to go on with. It is opened if it has contributors, and is otherwise asked for."""

    @abstractmethod
    def after_opening(self, state: CoordinatorState, opened: Tally) -> Tally:
        """Return the part that follows, in the same way."""


class PartByPart(Schedule):
    """Each part is uploaded and opened before the next, so every contributor is needed until the last."""

    def _largest_part(self, part_bytes: int, overhead: int) -> int:
        return min(part_bytes, _ROUND_BYTES // len(self._study.sites))

    def for_backend(self, summands: list[memoryview]) -> list[Any]:
        return list(map(bytes, summands))

    def for_holders(self, summed: list[bytes]) -> list[bytes]:
        return summed

    def after_uploads(self, state: CoordinatorState, uploaded: Tally) -> Tally:
        return uploaded

    def after_opening(self, state: CoordinatorState, opened: Tally) -> Tally:
        return opened.next_part(self._study)


class UploadsFirst(Schedule):
    """All parts are uploaded before any is opened, so a site may leave between two. Holders get only short keys."""

    def _largest_part(self, part_bytes: int, overhead: int) -> int:
        # The coordinator holds all sites' shares of every part, so a part should outweigh them.
        return max(part_bytes, len(self._study.sites) * overhead)

    def for_backend(self, summands: list[memoryview]) -> list[Any]:
        return summands

    def for_holders(self, summed: list[bytes]) -> list[bytes]:
        return [b""] * len(summed)

    def after_uploads(self, state: CoordinatorState, uploaded: Tally) -> Tally:
        question, contributors = uploaded.question, uploaded.contributors or ()
        if question.part and contributors != uploaded.asked:
            # Nothing has been opened, so the sum can start again without the sites that left.
            state.number, state.shelf = state.number + 1, {}
            again = replace(question, number=state.number, repeats=question.repeats or question.number, part=0)
            return Tally.of(self._study, again, contributors, uploaded.answers)
        state.shelf[question.part] = uploaded
        return state.shelf.pop(0) if question.is_last_part else uploaded.next_part(self._study)

    def after_opening(self, state: CoordinatorState, opened: Tally) -> Tally:
        return state.shelf.pop(opened.question.part + 1)


def schedule_of(study: BaseStudy) -> Schedule:
    return UploadsFirst(study) if study.uploads_all_parts_first else PartByPart(study)
