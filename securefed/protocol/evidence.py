"""Lets each site check a total that the coordinator passes on, such as those on which the disclosure rules rest.

With its upload, each site gives a proof that is linear in its input and hidden by pairwise masks. So the proofs of all
the sites add up to a proof of their total, and show nothing else. There are two kinds:

- In the first sum, which is short, the proof is the masked input itself, with a tag for each site that will check it.
  Meanwhile one site deals a secret to all of them.
- After that it is one number: a Wegman-Carter MAC of the input under that secret (Agrawal and Boneh, 2009).
"""

import hashlib
import hmac
from collections.abc import Iterator
from operator import mul
from typing import NamedTuple

import msgspec

from securefed.arithmetic.integers import Integers, view_of, word_count
from securefed.crypto.pairs import TAG_BYTES
from securefed.errors import InputError
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Evidence, Proof
from securefed.protocol.question import Question
from securefed.protocol.refusals import REFUSALS
from securefed.protocol.study import BaseStudy, ProofKind
from securefed.protocol.total import Total, total_of

_PRIME, _NUMBER_BYTES = 2**521 - 1, 66


class CheckedTotal(NamedTuple):
    """An earlier sum of this run, whose total the site has verified."""

    question: Question
    total: Total


def needs_secret(study: BaseStudy, question: Question) -> bool:
    return study.proof_kind(question.statistic) is not ProofKind.MASKED_INPUT


def prove(mailbox: Mailbox, secret: bytes, question: Question, integers: Integers) -> Proof:
    question_hash = question.hash()
    if needs_secret(mailbox.study, question):
        return Proof(_masked_mac(mailbox, secret, question_hash, integers))
    masked = _masked_input(mailbox, question_hash, integers)
    statement = _statement(mailbox, mailbox.name, question_hash, masked)
    tags = (mailbox.pair_key(site).tag(statement) for site in mailbox.study.site_names)
    return Proof(masked, b"".join(tags))


def for_site(evidence: Evidence, position: int) -> Evidence:
    """Leave out the tags that are for other sites than the one at this position of the roster."""
    own = slice(TAG_BYTES * position, TAG_BYTES * (position + 1))
    return msgspec.structs.replace(evidence, proofs=[Proof(proof.masked, proof.tags[own]) for proof in evidence.proofs])


def verify(mailbox: Mailbox, secret: bytes, evidence: Evidence) -> CheckedTotal:
    """Return the total, if it is the sum of what all the sites answered to the evidence's question."""
    study, question = mailbox.study, evidence.question
    job = question.jobs(study)[0]
    total = view_of(evidence.total, job.length, job.bits)
    if needs_secret(mailbox.study, question):
        is_proved = _fits_macs(secret, evidence, total)
    else:
        is_proved = len(evidence.proofs) == len(study.sites) and _fits_masked_inputs(mailbox, evidence, total)
    if not is_proved:
        raise InputError(REFUSALS["false-total"], "false-total")
    return CheckedTotal(question, total_of(study, [question], study.site_names, [[total.to_bytes()]]))


def _masked_input(mailbox: Mailbox, question_hash: bytes, integers: Integers) -> bytes:
    added, subtracted = [integers.to_bytes()], [Integers.zeros(len(integers), integers.bits).to_bytes()]
    for mask, is_added in _masks(mailbox, question_hash, 8 * word_count(integers.bits) * len(integers)):
        (added if is_added else subtracted).append(mask)
    size = len(integers), integers.bits
    return (Integers.total(added, *size) - Integers.total(subtracted, *size)).to_bytes()


def _fits_masked_inputs(mailbox: Mailbox, evidence: Evidence, total: Integers) -> bool:
    question_hash = evidence.question.hash()
    for site, proof in zip(mailbox.study.site_names, evidence.proofs, strict=True):
        if not mailbox.pair_key(site).is_tag_of(_statement(mailbox, site, question_hash, proof.masked), proof.tags):
            return False
    proved = Integers.total((proof.masked for proof in evidence.proofs), len(total), total.bits)
    return proved.to_bytes() == total.to_bytes()


def _statement(mailbox: Mailbox, site: str, question_hash: bytes, masked: bytes) -> bytes:
    return b"proof tags" + mailbox.study.hash + question_hash + mailbox.study.numbers[site].to_bytes(2) + masked


def _masked_mac(mailbox: Mailbox, secret: bytes, question_hash: bytes, integers: Integers) -> bytes:
    point, pad = _mac_key(secret, question_hash)
    mac = _polynomial(integers.to_ints(), point)
    if mailbox.name == mailbox.study.dealer:
        mac += pad
    for mask, is_added in _masks(mailbox, question_hash, _NUMBER_BYTES + 16):
        mac += int.from_bytes(mask) if is_added else -int.from_bytes(mask)
    return (mac % _PRIME).to_bytes(_NUMBER_BYTES)


def _fits_macs(secret: bytes, evidence: Evidence, total: Integers) -> bool:
    point, pad = _mac_key(secret, evidence.question.hash())
    numbers = total.to_ints()
    proved = sum(int.from_bytes(proof.masked) for proof in evidence.proofs) % _PRIME
    expected = (_polynomial(numbers, point) + pad) % _PRIME
    is_in_field = max(map(abs, numbers), default=0) <= _PRIME // 2
    return is_in_field and hmac.compare_digest(proved.to_bytes(_NUMBER_BYTES), expected.to_bytes(_NUMBER_BYTES))


def _mac_key(secret: bytes, question_hash: bytes) -> tuple[int, int]:
    """Return a point and a pad that serve this one question."""
    stream = hashlib.shake_256(hmac.digest(secret, b"mac" + question_hash, "sha256")).digest(32 + _NUMBER_BYTES + 16)
    return int.from_bytes(stream[:32]), int.from_bytes(stream[32:])


def _polynomial(coefficients: list[int], point: int) -> int:
    """Horner's rule on blocks, within which the short coefficients make the products quick."""
    powers = [point]
    while len(powers) ** 2 < len(coefficients):
        powers.append(powers[-1] * point % _PRIME)
    value = 0
    for start in range(0, len(coefficients), len(powers)):
        block = coefficients[start : start + len(powers)]
        value = (value * powers[len(block) - 1] + sum(map(mul, reversed(block), powers))) % _PRIME
    return value


def _masks(mailbox: Mailbox, question_hash: bytes, size: int) -> Iterator[tuple[bytes, bool]]:
    """Yield the mask that this site has with each other one, and whether it is this site that adds it."""
    study, purpose = mailbox.study, b"proof mask" + mailbox.study.hash + question_hash
    for other in study.site_names:
        if other != mailbox.name:
            mask = hashlib.shake_256(mailbox.pair_key(other).digest(purpose)).digest(size)
            yield mask, study.numbers[mailbox.name] < study.numbers[other]
