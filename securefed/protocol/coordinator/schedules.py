"""The order in which the parts of a long vector are uploaded and opened.

A long vector is cut into parts, so that the memory needed beyond the inputs and the result stays bounded. With two
parts, the two schedules are:

    PartByPart     upload 1, open 1, upload 2, open 2      every backend but SecAgg
    UploadsFirst   upload 1, upload 2, open 1, open 2      SecAgg
"""

import dataclasses
from abc import ABC, abstractmethod

from msgspec.structs import replace

from securefed.arithmetic.nested import size_of
from securefed.protocol.coordinator.state import CoordinatorState, PartState
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy

PART_BYTES = 2**25
"""By default, about the most bytes that a site sends at once."""

_ROUND_BYTES = 2**30  # for all sites together, since the coordinator may have to hold every site's shares
_SHORTEST_PART = 1024  # values
_ENVELOPE_BYTES = 130


class Schedule(ABC):
    """Decides into how many parts a vector is cut, and which part comes next."""

    def __init__(self, study: BaseStudy) -> None:
        self._study = study

    def count_parts(self, question: Question, part_bytes: int) -> int:
        """Return how many parts keep each upload near `part_bytes`, and under the study's limit on messages."""
        study, jobs = self._study, question.jobs(self._study)
        empty_upload_bytes = sum(study.backend.upload_bytes(dataclasses.replace(job, length=0)) for job in jobs)
        value_bytes = sum(map(study.backend.upload_bytes, jobs)) - empty_upload_bytes
        overhead = empty_upload_bytes + _ENVELOPE_BYTES * len(study.holders)
        # Only half of the room in a message is used, in case the backend's estimate of its upload is too low.
        room = (study.max_message_bytes - overhead) // 2
        largest_part = max(min(self._largest_part(part_bytes, overhead), room), 1)
        parts = (value_bytes + largest_part - 1) // largest_part
        most_parts = size_of(question.layout) // _SHORTEST_PART
        return max(min(parts, most_parts), 1)

    @abstractmethod
    def _largest_part(self, part_bytes: int, overhead: int) -> int:
        """Return how many bytes of values a site should send at once. Every part also costs `overhead` bytes."""

    @abstractmethod
    def for_holders(self, summed: list[bytes]) -> list[bytes]:
        """Return as much of the added summands as the holders need in order to reply."""

    @abstractmethod
    def after_uploads(self, state: CoordinatorState, uploaded: PartState) -> PartState:
        """Return the part to go on with, now that a part's uploads are in.

        If the returned part has contributors it is opened next. Otherwise the sites are asked to upload it.
        """

    @abstractmethod
    def after_opening(self, state: CoordinatorState, opened: PartState) -> PartState:
        """Return the part to go on with, as `after_uploads` does, now that a part before the last has been opened."""


class PartByPart(Schedule):
    """Uploads and opens each part before the next. Every contributor must therefore stay until the last part."""

    def _largest_part(self, part_bytes: int, overhead: int) -> int:
        return min(part_bytes, _ROUND_BYTES // len(self._study.sites))

    def for_holders(self, summed: list[bytes]) -> list[bytes]:
        return summed

    def after_uploads(self, state: CoordinatorState, uploaded: PartState) -> PartState:
        return uploaded

    def after_opening(self, state: CoordinatorState, opened: PartState) -> PartState:
        return opened.next_part(self._study)


class UploadsFirst(Schedule):
    """Uploads all parts before it opens any, so that a site may drop out between two parts.

    That is affordable because the holders get only shares of short seeds, and never the long vectors.
    """

    def _largest_part(self, part_bytes: int, overhead: int) -> int:
        # The coordinator holds all sites' shares for every part, so a part should be at least as large as those shares.
        return max(part_bytes, len(self._study.sites) * overhead)

    def for_holders(self, summed: list[bytes]) -> list[bytes]:
        return [b""] * len(summed)

    def after_uploads(self, state: CoordinatorState, uploaded: PartState) -> PartState:
        question = uploaded.question
        has_lost_a_site = question.part > 0 and (uploaded.contributors or ()) != uploaded.asked
        if has_lost_a_site:
            return self._start_again(state, uploaded)
        state.other_parts[question.part] = uploaded
        if question.is_last_part:
            return state.other_parts.pop(0)
        return uploaded.next_part(self._study)

    def after_opening(self, state: CoordinatorState, opened: PartState) -> PartState:
        return state.other_parts.pop(opened.question.part + 1)

    def _start_again(self, state: CoordinatorState, uploaded: PartState) -> PartState:
        """Ask the remaining sites for the same answer from its first part. That is safe, since nothing was opened."""
        question = uploaded.question
        state.number += 1
        state.other_parts = {}
        again = replace(question, number=state.number, repeats=question.repeats or question.number, part=0)
        return PartState.start(self._study, again, uploaded.contributors or (), uploaded.answers)


def schedule_of(study: BaseStudy) -> Schedule:
    return UploadsFirst(study) if study.uploads_all_parts_first else PartByPart(study)
