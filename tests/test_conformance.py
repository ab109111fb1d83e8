from dataclasses import dataclass

import pytest

import securefed as sf
from securefed.backends import Integers
from securefed.backends.masking import Masking
from securefed.backends.plaintext import Plaintext
from securefed.backends.shamir import Shamir
from securefed.conformance import CHECKS, check_backend


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("check", CHECKS)
def test_built_in_backends_conform(backend, check):
    check(backend)


def test_paillier_defaults_to_3072_bits():
    aggregator = sf.SecureAggregator(range(3), "paillier")
    assert int.from_bytes(aggregator.study.key_holder.backend_key[:384]).bit_length() == 3072
    assert aggregator.sum([1, 2, 3.5]).value == 6.5


@dataclass(frozen=True)
class ThroughFloats(Plaintext):
    def upload(self, job, site, values):
        return super().upload(job, site, Integers.from_ints(values.to_floats(), job.bits))


@dataclass(frozen=True)
class PadsShortInput(Plaintext):
    def add(self, job, summed, summand):
        size = len(Integers.from_ints([0] * job.length, job.bits).to_bytes())
        return super().add(job, summed, summand.ljust(size)[:size])


@dataclass(frozen=True)
class NeedsEveryHolder(Shamir):
    def finish(self, job, summed, notes, replies):
        return super().finish(job, summed, notes, {site: replies[site] for site in job.sites})


@dataclass(frozen=True)
class CondensesUnderAName(Masking):
    def condense(self, job, replies):
        return {"total": super().condense(job, replies)[""]}


@pytest.mark.parametrize(
    ("broken", "check"),
    [
        (ThroughFloats, "every_width"),
        (PadsShortInput, "wrong_size"),
        (NeedsEveryHolder, "replies_it_needs"),
        (CondensesUnderAName, "a later holder"),
    ],
)
def test_broken_backends_fail(broken, check):
    with pytest.raises(AssertionError, match=check):
        check_backend(broken())
