"""Converts the saved states of versions 1 and 2 into the layout of version 3.

No party answers a message of an earlier version, so a sum that was under way usually cannot be finished. Unless the
coordinator already has all that it needs, it asks the question again under the same number. The other parties are
told to expect that number once more.

States are stored as MessagePack arrays. The classes below give names to the positions in those arrays.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from securefed.errors import MessageError

_UPLOADING, _OPENING = 1, 4  # a stage is stored as the kind of its requests: ASK and COLLECT


class _Array(msgspec.Struct, array_like=True):
    """A record that is stored as an array. Fields at its end may be missing, and then have their defaults."""


SomeArray = TypeVar("SomeArray", bound=_Array)


# The layouts of version 2. Version 1 has the same layouts, without their later fields.


class _OldQuestion(_Array):
    run: bytes
    number: int
    statistic: str
    params: dict[str, Any]
    layout: Any
    weighted: bool
    salt: bytes = b""
    invited: list[str] = []
    marks: Any = ()
    parts: int = 1
    part: int = 0
    repeats: int = 0


class _OldPart(_Array):
    question: _OldQuestion
    question_hash: bytes
    summed: list[bytes] | None = None
    notes: dict[str, Any] = {}
    stamps: Any = None
    shares: Any = None
    contributors: list[str] | None = None
    answered: list[str] = []
    replies: list[Any] = []
    asked: list[str] = []
    idle: list[str] = []
    totals: list[bytes] | None = None


class _OldCoordinator(_Array):
    run: bytes
    number: int = 0
    cohort: list[str] | None = None
    current: _OldPart | None = None
    other_parts: dict[int, _OldPart] = {}
    may_excuse: bool = False
    excused: dict[str, str] = {}


class _OldSavedPart(_Array):
    part: _OldPart


class _OldRun(_Array):
    asked: int = 0
    replied: int = 0
    cohort: list[str] | None = None


class _OldHolder(_Array):
    runs: dict[bytes, _OldRun] = {}
    uploads: int = 0
    parts: Any = None
    cost: float = 0


# The layouts of version 3, as far as a conversion fills them in. Each has the first fields of the protocol's class of
# the same name, which this package cannot import. A test checks that the two agree.


class Question(_OldQuestion):
    is_resumed: bool = False


class PartState(_Array):
    question: _OldQuestion
    summed: list[bytes] | None = None
    notes: dict[str, Any] = {}
    stamps: dict[str, bytes] = {}
    shares: dict[str, Any] = {}
    contributors: list[str] | None = None
    answered: list[str] = []
    replies: list[Any] = []
    asked: list[str] = []
    idle: list[str] = []
    totals: list[bytes] | None = None


class CoordinatorState(_Array):
    run: bytes
    number: int
    cohort: list[str] | None
    current: PartState | None = None
    other_parts: dict[int, PartState] = {}
    may_excuse: bool = False
    excused: dict[str, str] = {}
    stage: int = _UPLOADING


class SavedPart(_Array):
    part: PartState


class RunProgress(_OldRun):
    own_shares: list[bytes] = []
    upload: bytes = b""
    asked_part: int = 0
    replied_part: int = 0
    is_idle: bool = False
    paid_for: int = 0


class HolderState(_Array):
    runs: dict[bytes, _OldRun]
    uploads: int
    parts: dict[bytes, Any]
    cost: float


def convert_coordinator_state(
    contents: Any, holders: Sequence[str], replies_needed: int, min_sites: int
) -> CoordinatorState:
    """Keep the sum under way if it can be finished without another message. Otherwise prepare to ask it again."""
    old = _read(contents, _OldCoordinator)
    state = CoordinatorState(run=old.run, number=old.number, cohort=old.cohort)
    if old.current is None:
        return state
    state.may_excuse = old.may_excuse
    if not _can_finish(old.current, holders, replies_needed, min_sites):
        state.current = _to_ask_again(old.current)
        return state
    state.current = _to_finish(old.current, not_waited_for=holders or old.current.asked)
    state.other_parts = {number: _to_finish(part) for number, part in old.other_parts.items()}
    state.excused = old.excused
    state.stage = _OPENING if replies_needed else _UPLOADING
    return state


def convert_saved_part(contents: Any) -> SavedPart:
    """Convert one part of a long sum, which a ledger stored apart from the coordinator's state."""
    return SavedPart(_to_finish(_read(contents, _OldSavedPart).part))


def convert_holder_state(contents: Any) -> HolderState:
    """Step a site or key holder back by one question in its latest run, so that it accepts that question again.

    Every run keeps its list of contributors, so the repeated question cannot open a total of other sites.
    """
    old = _read(contents, _OldHolder)
    runs = dict(old.runs)
    if runs:
        name, latest = next(reversed(runs.items()))
        previous_number = max(latest.asked, latest.replied, 1) - 1
        runs[name] = RunProgress(
            asked=min(latest.asked, previous_number),
            replied=min(latest.replied, previous_number),
            cohort=latest.cohort,
            paid_for=latest.asked,
        )
    return HolderState(runs=runs, uploads=old.uploads, parts={}, cost=old.cost)


def _can_finish(part: _OldPart, holders: Sequence[str], replies_needed: int, min_sites: int) -> bool:
    if part.question.part + 1 != part.question.parts:
        return False
    if not replies_needed:
        return len(part.notes) >= min_sites
    is_being_opened = part.contributors is not None
    return is_being_opened and len(part.answered) >= replies_needed and set(part.answered) <= set(holders)


def _to_ask_again(part: _OldPart) -> PartState:
    # The new salt is derived and not random, so that the question is the same however often this state is converted.
    salt = hashlib.sha256(part.question_hash).digest()[:16]
    from_the_start = msgspec.structs.replace(part.question, salt=salt, part=0, repeats=0)
    question = Question(**msgspec.structs.asdict(from_the_start), is_resumed=True)
    return PartState(question=question, replies=[{} for _ in part.replies], asked=question.invited)


def _to_finish(part: _OldPart, not_waited_for: Sequence[str] = ()) -> PartState:
    """Keep what is needed to compute the part's total. The parties in `not_waited_for` count as having answered."""
    return PartState(
        question=part.question,
        summed=part.summed,
        notes=part.notes,
        contributors=part.contributors,
        answered=[*part.answered, *not_waited_for],
        replies=part.replies,
        asked=part.asked,
        idle=part.idle,
        totals=part.totals,
    )


def _read(contents: Any, layout: type[SomeArray]) -> SomeArray:
    try:
        return msgspec.convert(contents, layout, builtin_types=(bytes,))
    except msgspec.ValidationError:
        raise MessageError("the state that an earlier release saved is malformed, and cannot be converted") from None
