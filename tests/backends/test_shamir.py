from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pytest

import securefed as sf
from securefed.audit import audit_backend
from securefed.backends.shamir import Shamir
from securefed.conformance import check_backend
from tests.support import exact_total


def test_any_threshold_of_holders_finishes_and_fewer_do_not():
    aggregator, inputs = sf.SecureAggregator(list("abcde"), threshold=3), [1.5, 2, 3, 4, -5]
    for gone in combinations("abcde", 2):
        total = aggregator.sum(inputs, dropouts=gone)
        assert (total.value, total.contributors) == (5.5, tuple("abcde"))
    with pytest.raises(sf.CohortError, match=r"no reply from 'a', 'c', 'e'.*threshold of 3"):
        aggregator.sum(inputs, dropouts=["a", "c", "e"])


@pytest.mark.parametrize("faulty", "abcd")
def test_spare_shares_that_disagree_are_an_error(faulty):
    @dataclass(frozen=True)
    class OneBadHolder(Shamir):
        def reply(self, job, holder, *rest):
            reply = super().reply(job, holder, *rest)
            return bytes([reply[0] ^ (holder == faulty)]) + reply[1:]

    with pytest.raises(sf.ProtocolError, match="disagree"):
        sf.secure_sum(dict.fromkeys("abcd", 1.0), OneBadHolder())


@pytest.mark.parametrize("threshold", [0, 1, -1, 4, 2.5, "2", True])
def test_impossible_thresholds(threshold):
    with pytest.raises(sf.StudyError, match="threshold"):
        sf.secure_sum([1, 2, 3], threshold=threshold)


@pytest.mark.parametrize("length", [0, 1, 2, 3, 4, 100])
def test_packed_shares_need_more_holders(length):
    aggregator, rows = (
        sf.SecureAggregator(range(7), threshold=3, packing=3),
        np.random.default_rng(0).normal(size=(7, length)),
    )
    assert list(aggregator.sum(rows, dropouts=["0", "4"]).exact) == exact_total(rows.tolist())
    with pytest.raises(sf.CohortError):
        aggregator.sum(rows, dropouts=["0", "4", "5"])


@pytest.mark.slow
def test_packed_shares_conform_and_pass_the_audit():
    check_backend("shamir", packing=2)
    audit_backend("shamir", packing=2).assert_passed()
