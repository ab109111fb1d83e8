"""How the holders make sure that they were all given the same list of contributors.

If sites may be absent, a cheating coordinator could give some holders a list with a site and other holders a list
without it. It could then open both totals and subtract them. So before a holder replies for an incomplete list, it
requires a quorum of holders to have confirmed that same list.

This is the consistency round of Bonawitz et al. (2017). A holder has to convince only the other holders, and no third
party. So in place of a signature it sends one tag for each holder, under the key of their pair (Castro and Liskov,
1999).
"""

from collections.abc import Mapping, Sequence

from securefed.crypto.pairs import TAG_BYTES
from securefed.errors import CohortError
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.question import Question, packed
from securefed.protocol.study import BaseStudy


def is_confirmation_needed(study: BaseStudy, question: Question, contributors: Sequence[str]) -> bool:
    """Say whether the holders must confirm this list before they reply.

    They need not if every site that was asked has contributed, since the question itself then fixes the list. But a
    question that resumes after an upgrade always needs it, since some holders may have opened another list before.
    """
    is_site_absent = tuple(contributors) != question.asked(study)
    return study.quorum > 0 and (is_site_absent or question.is_resumed)


def confirm(mailbox: Mailbox, run: bytes, contributors: Sequence[str]) -> bytes:
    """Return this holder's confirmation of a list: one tag for each holder, joined in the study's order."""
    statement = _statement(mailbox.study, mailbox.name, run, contributors)
    return b"".join(mailbox.pair_key(holder).tag(statement) for holder in mailbox.study.holders)


def tags_for(study: BaseStudy, holder: str, confirmations: Mapping[str, bytes]) -> dict[str, bytes]:
    """Cut out of each confirmation the tag that is meant for this holder."""
    if not confirmations:
        return {}
    start = TAG_BYTES * study.holders.index(holder)
    return {sender: tags[start : start + TAG_BYTES] for sender, tags in confirmations.items()}


def check_confirmed(mailbox: Mailbox, run: bytes, contributors: Sequence[str], tags: Mapping[str, bytes]) -> None:
    """Raise unless the tags prove that a quorum of holders has confirmed this very list for this run."""
    study, confirmed = mailbox.study, 0
    for sender in set(study.holders).intersection(tags):
        if mailbox.pair_key(sender).is_tag_of(_statement(study, sender, run, contributors), tags[sender]):
            confirmed += 1
    if confirmed < study.quorum:
        raise CohortError(
            f"a site is absent, so {study.quorum} holders must have confirmed this list of contributors, and only "
            f"{confirmed} have; nothing is released"
        )


def _statement(study: BaseStudy, sender: str, run: bytes, contributors: Sequence[str]) -> bytes:
    return b"confirm" + study.hash + packed((sender, run, contributors))
