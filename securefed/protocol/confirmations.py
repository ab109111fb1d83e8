"""How holders tell each other which list of contributors they were given, so that only one list is ever opened.

This is the consistency round of Bonawitz et al. (2017). In place of a signature each holder sends one tag for every
other, under the key of their pair (Castro and Liskov, 1999), since no one has to convince a third party.
"""

from collections.abc import Mapping, Sequence

from securefed.crypto.pairs import TAG_BYTES
from securefed.errors import CohortError
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.question import Question, packed
from securefed.protocol.study import BaseStudy


def is_confirmation_needed(study: BaseStudy, question: Question, contributors: Sequence[str]) -> bool:
    """If every site that was asked has contributed, then the question itself fixes the list.

    A resumed question always needs a confirmation, since some holders may have opened another list before the upgrade.
    """
    return study.quorum > 0 and (tuple(contributors) != question.asked(study) or question.is_resumed)


def confirm(mailbox: Mailbox, run: bytes, contributors: Sequence[str]) -> bytes:
    """Return this holder's tag for each holder, end to end."""
    statement = _statement(mailbox.study, mailbox.name, run, contributors)
    return b"".join(mailbox.pair_key(holder).tag(statement) for holder in mailbox.study.holders)


def tags_for(study: BaseStudy, holder: str, confirmations: Mapping[str, bytes]) -> dict[str, bytes]:
    """Pick one holder's tags out of all the confirmations."""
    start = TAG_BYTES * study.holders.index(holder) if confirmations else 0
    return {sender: tags[start : start + TAG_BYTES] for sender, tags in confirmations.items()}


def check_confirmed(mailbox: Mailbox, run: bytes, contributors: Sequence[str], tags: Mapping[str, bytes]) -> None:
    study, confirmed = mailbox.study, 0
    for sender in set(study.holders).intersection(tags):
        if mailbox.pair_key(sender).is_tag_of(_statement(study, sender, run, contributors), tags[sender]):
            confirmed += 1
    if confirmed < study.quorum:
        raise CohortError(
            f"a site is absent, so {study.quorum} holders must have confirmed this list of contributors, and "
            f"{confirmed} have; nothing is released"
        )


def _statement(study: BaseStudy, sender: str, run: bytes, contributors: Sequence[str]) -> bytes:
    return b"confirm" + study.hash + packed((sender, run, contributors))
