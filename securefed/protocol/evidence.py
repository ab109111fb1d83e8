"""Lets each site check an earlier total that the coordinator passes back to it.

A site may base its next answer, or its decision to refuse, on an earlier total. A cheating coordinator could invent
that total. So with its upload each site sends a proof that is linear in its input and hidden by pairwise masks. The
masks cancel in the sum, so all sites' proofs together prove their total and reveal nothing else. There are two kinds:

- `ProofKind.MASKED_INPUT`: the masked input itself, with an authentication tag for each site that will check it. This
  suits a short first sum, during which one site deals a shared secret to all sites.
- `ProofKind.MAC`: one number, a Wegman-Carter MAC of the input under that secret (Agrawal and Boneh, 2009).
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
from securefed.protocol.refusals import FALSE_TOTAL, REFUSALS
from securefed.protocol.study import BaseStudy, ProofKind
from securefed.protocol.total import Total, total_of

_PRIME = 2**521 - 1  # MACs are computed modulo this prime
_MAC_BYTES = 66
_UNIFORM_BYTES = _MAC_BYTES + 16  # so many random bytes are close to uniform modulo the prime


class CheckedTotal(NamedTuple):
    """An earlier sum of this run, whose total the site has verified."""

    question: Question
    total: Total


def needs_secret(study: BaseStudy, question: Question) -> bool:
    return study.proof_kind(question.statistic) is not ProofKind.MASKED_INPUT


def prove(mailbox: Mailbox, secret: bytes, question: Question, integers: Integers) -> Proof:
    """Return this site's proof of its input to the question."""
    question_hash = question.hash()
    if needs_secret(mailbox.study, question):
        return Proof(_masked_mac(mailbox, secret, question_hash, integers))
    masked = _masked_input(mailbox, question_hash, integers)
    statement = _statement(mailbox, mailbox.name, question_hash, masked)
    tags = (mailbox.pair_key(site).tag(statement) for site in mailbox.study.site_names)
    return Proof(masked, b"".join(tags))


def for_site(evidence: Evidence, position: int) -> Evidence:
    """Return the evidence with only the tags that are meant for the site at this position in the study."""
    own = slice(TAG_BYTES * position, TAG_BYTES * (position + 1))
    return msgspec.structs.replace(evidence, proofs=[Proof(proof.masked, proof.tags[own]) for proof in evidence.proofs])


def verify(mailbox: Mailbox, secret: bytes, evidence: Evidence) -> CheckedTotal:
    """Return the evidence's total, or raise unless it is the sum of all sites' inputs to the evidence's question."""
    study, question = mailbox.study, evidence.question
    job = question.jobs(study)[0]
    total = view_of(evidence.total, job.length, job.bits)
    if needs_secret(mailbox.study, question):
        is_proved = _fits_macs(secret, evidence, total)
    else:
        is_proved = len(evidence.proofs) == len(study.sites) and _fits_masked_inputs(mailbox, evidence, total)
    if not is_proved:
        raise InputError(REFUSALS[FALSE_TOTAL], FALSE_TOTAL)
    return CheckedTotal(question, total_of(study, [question], study.site_names, [[total.to_bytes()]]))


# The proof that is a masked input


def _masked_input(mailbox: Mailbox, question_hash: bytes, integers: Integers) -> bytes:
    added = [integers.to_bytes()]
    subtracted = [Integers.zeros(len(integers), integers.bits).to_bytes()]
    for mask, is_added in _masks(mailbox, question_hash, 8 * word_count(integers.bits) * len(integers)):
        if is_added:
            added.append(mask)
        else:
            subtracted.append(mask)
    size = len(integers), integers.bits
    return (Integers.total(added, *size) - Integers.total(subtracted, *size)).to_bytes()


def _fits_masked_inputs(mailbox: Mailbox, evidence: Evidence, total: Integers) -> bool:
    """Say whether each masked input comes from its site, and all of them add up to the total."""
    question_hash = evidence.question.hash()
    for site, proof in zip(mailbox.study.site_names, evidence.proofs, strict=True):
        if not mailbox.pair_key(site).is_tag_of(_statement(mailbox, site, question_hash, proof.masked), proof.tags):
            return False
    proved = Integers.total((proof.masked for proof in evidence.proofs), len(total), total.bits)
    return proved.to_bytes() == total.to_bytes()


def _statement(mailbox: Mailbox, site: str, question_hash: bytes, masked: bytes) -> bytes:
    return b"proof tags" + mailbox.study.hash + question_hash + mailbox.study.numbers[site].to_bytes(2) + masked


# The proof that is a MAC


def _masked_mac(mailbox: Mailbox, secret: bytes, question_hash: bytes, integers: Integers) -> bytes:
    point, pad = _mac_key(secret, question_hash)
    mac = _polynomial(integers.to_ints(), point)
    if mailbox.name == mailbox.study.secret_giver:
        mac += pad  # only one site adds the pad, so that it occurs once in the sum
    for mask, is_added in _masks(mailbox, question_hash, _UNIFORM_BYTES):
        mac += int.from_bytes(mask) if is_added else -int.from_bytes(mask)
    return (mac % _PRIME).to_bytes(_MAC_BYTES)


def _fits_macs(secret: bytes, evidence: Evidence, total: Integers) -> bool:
    """Say whether the sites' MACs add up to the MAC of the total."""
    point, pad = _mac_key(secret, evidence.question.hash())
    numbers = total.to_ints()
    proved = sum(int.from_bytes(proof.masked) for proof in evidence.proofs) % _PRIME
    expected = (_polynomial(numbers, point) + pad) % _PRIME
    # Without this bound, a false total could pass by differing from the true one by a multiple of the prime.
    is_in_field = max(map(abs, numbers), default=0) <= _PRIME // 2
    return is_in_field and hmac.compare_digest(proved.to_bytes(_MAC_BYTES), expected.to_bytes(_MAC_BYTES))


def _mac_key(secret: bytes, question_hash: bytes) -> tuple[int, int]:
    """Return the secret point at which the MAC's polynomial is evaluated, and its pad. Both serve one question."""
    stream = hashlib.shake_256(hmac.digest(secret, b"mac" + question_hash, "sha256")).digest(32 + _UNIFORM_BYTES)
    return int.from_bytes(stream[:32]), int.from_bytes(stream[32:])


def _polynomial(coefficients: list[int], point: int) -> int:
    """Evaluate c[0]·point^n + ... + c[n-1]·point modulo the prime.

    This is Horner's rule, applied to blocks of coefficients. Within a block, each product has one short factor, which
    is much quicker than a product of two numbers as long as the prime.
    """
    powers = [point]
    while len(powers) ** 2 < len(coefficients):
        powers.append(powers[-1] * point % _PRIME)
    value = 0
    for start in range(0, len(coefficients), len(powers)):
        block = coefficients[start : start + len(powers)]
        value = (value * powers[len(block) - 1] + sum(map(mul, reversed(block), powers))) % _PRIME
    return value


def _masks(mailbox: Mailbox, question_hash: bytes, size: int) -> Iterator[tuple[bytes, bool]]:
    """Yield the mask that this site shares with each other site, and whether this site adds it or subtracts it."""
    study, purpose = mailbox.study, b"proof mask" + mailbox.study.hash + question_hash
    for other in study.site_names:
        if other != mailbox.name:
            mask = hashlib.shake_256(mailbox.pair_key(other).digest(purpose)).digest(size)
            yield mask, study.numbers[mailbox.name] < study.numbers[other]
