import copy
import math
from collections import OrderedDict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import securefed as sf


def test_model_weights_keep_their_structure():
    def model(k):
        return OrderedDict(
            conv=np.full((2, 3, 1), 0.25 * k, np.float32),
            batches=np.array(10**14 + k),
            layers=[np.array([k], np.uint8), {7: np.float16(k)}, np.array([True, False])],
        )

    reordered = OrderedDict(reversed(model(3).items()))
    total = sf.secure_sum({"a": model(1), "b": model(2), "c": reordered}, weights={"c": 2, "a": 1, "b": 1})
    assert list(total.value) == ["conv", "batches", "layers"]
    assert np.array_equal(total.value["conv"], np.full((2, 3, 1), 2.25))
    assert total.value["batches"] == 4 * 10**14 + 9
    assert total.mean["layers"][1] == {7: 2.25}
    assert total.value["layers"][2].tolist() == [4, 0]
    assert (total.contributors, total.weight) == (("a", "b", "c"), 4)


def test_lists_of_numbers_are_arrays_and_memory_order_does_not_matter():
    grid = np.arange(6).reshape(2, 3)
    total = sf.secure_sum([grid.tolist(), np.asfortranarray(grid), grid.astype(">f4")])
    assert np.array_equal(total.value, 3 * grid)


def test_large_python_integers_beside_floats_stay_exact():
    for row in ([2**53 + 1, 0.5], deque([2**53 + 1, 0.5]), pd.DataFrame({"n": [2**53 + 1], "x": [0.5]})):
        assert sf.secure_sum([row] * 3, bound=1e18).exact.flat[0] == 3 * (2**53 + 1)
    assert sf.secure_sum([Fraction(np.int64(2**32 + 1))] * 3, resolution=2**-32).value == 3 * (2**32 + 1)


def test_a_series_is_matched_by_its_labels():
    weights = pd.Series([1, 2, 3])
    assert sf.secure_sum(pd.Series([1, 10, 100]).sort_values(ascending=False), weights=weights).value == 321
    assert sf.secure_sum({2: 100, 0: 1, 1: 10}, weights=weights).value == 321
    assert sf.secure_sum({"x": 1, "y": 10, "z": 100}, weights=weights).value == 321


def test_a_mean_that_the_grid_has_blurred_is_refused():
    assert sf.secure_sum([1, 2, 3], weights=[1e-6] * 3).mean == pytest.approx(2, abs=1e-12)
    with pytest.raises(sf.InputError, match="scale the weights up"):
        _ = sf.secure_sum([1, 2, 3], weights=[1e-21] * 3).mean


def test_a_coarse_grid_does_not_round_the_weights():
    total = sf.secure_sum([1e6] * 3, weights=[0.625] * 3, bound=1e7, resolution=1)
    assert (total.mean, total.error_bound) == (1e6, 1.5)
    assert sf.secure_sum([2.0**-20] * 3, weights=[250_000] * 3, bound=1).mean == 2.0**-20


def test_one_weight_may_be_zero():
    assert sf.secure_sum([5, 1, 3], weights=np.array([0, 1, 1])).mean == 2


GOOD = {"a": np.ones(2), "b": np.ones(2), "c": np.ones(2)}
FRAME = pd.DataFrame({"x": [1.0], "y": [2.0]})


@pytest.mark.parametrize(
    ("inputs", "weights", "message"),
    [
        (GOOD | {"b": [1, math.nan]}, None, "'b'.*NaN"),
        (GOOD | {"c": [1, -math.inf]}, None, "'c'.*infinite"),
        (GOOD | {"b": [1, 2e15]}, None, "'b'.*bound"),
        (GOOD, [1, 1, 2e15], "'c'.*bound"),
        (GOOD, [1, -1, 1], "'b'.*negative"),
        (GOOD, [1, math.nan, 1], "'b'.*NaN"),
        (GOOD, [1, None, 1], "'b'.*weight"),
        (GOOD, [1, [1, 2], 1], "'b'.*one finite number"),
        (GOOD, [1e-40] * 3, "'a'.*rescale"),
        (GOOD, np.ma.array([1, 5, 1], mask=[0, 1, 0]), "'b'.*weight"),
        (GOOD, np.array([1, 2, 3], "timedelta64[ns]"), "'a'.*weight"),
        (GOOD | {"b": [Decimal("1e-99999999"), 0]}, None, "'b'.*exponent"),
        ([namedtuple("Row", order)(1, 2) for order in ("x y", "x y", "y x")], None, "'c'.*labels"),
        (GOOD, [0, 0, 0], "weights total 0"),
        (GOOD, [1, 1], "2 weights were given for 3 sites"),
        (GOOD, {"a": 1, "b": 1}, "'c' has an input or a weight"),
        (dict(reversed(GOOD.items())), [1, 2, 3], "weights as a dict"),
        (GOOD | {"c": np.ones((1, 2))}, None, r"'c' differs from site 'a'.*shape \(1, 2\), not \(2,\)"),
        ([{"w": 1}, {"v": 1}, {"w": 1}], None, "'b'.*lacks the key 'w'"),
        ([{"w": 1}, {"w": 1, "v": 1}, {"w": 1}], None, "'b'.*extra key 'v'"),
        ([[np.ones(1)], [np.ones(1)] * 2, [np.ones(1)]], None, "'b'.*length 2, not 1"),
        (GOOD | {"b": {"w": 1}}, None, "'b'.*a dict, not an array"),
        ([FRAME, FRAME, FRAME[["y", "x"]]], None, "'c'.*labels"),
        (GOOD | {"b": np.array([1j, 1])}, None, "'b'.*complex"),
        (GOOD | {"b": np.array(["1", "2"])}, None, "'b'.*text"),
        (GOOD | {"b": np.array([None, 1])}, None, "'b'.*NoneType"),
        (GOOD | {"b": np.ma.array([1, 2], mask=[0, 1])}, None, "'b'.*masked"),
        ({"a": 1, "b": 1}, None, "no input from 'c'"),
        (GOOD | {"d": np.ones(2)}, None, "unknown site 'd'"),
        ([np.broadcast_to(0.0, 10**9 + 1)] * 3, None, "more than the 1,000,000,000"),
        (7, None, "mapping or sequence"),
    ],
)
def test_bad_input_is_named_and_the_aggregator_goes_on(inputs, weights, message):
    aggregator = sf.SecureAggregator(["a", "b", "c"])
    with pytest.raises(sf.SecureFedError, match=message):
        aggregator.sum(inputs, weights)
    assert aggregator.sum(GOOD).value.tolist() == [3, 3]


def test_an_input_that_holds_itself_is_refused():
    (loop := []).append(loop)
    with pytest.raises(sf.InputError, match="nested"):
        sf.secure_sum([loop] * 3)


@pytest.mark.parametrize(
    ("sites", "options", "message"),
    [
        ([], {}, "too few sites"),
        (["a", "b"], {}, "too few sites.*min_contributors"),
        (["a", "b", "a"], {}, "duplicate site 'a'"),
        (["a", "b", "coordinator"], {}, "rename"),
        (["a", "b", "c\x1b[0m"], {}, "printable"),
        ("abc", {}, "must be a list"),
        ({"a", "b", "c"}, {}, "not a set"),
        (range(1001), {}, "limit of 1000"),
        (range(3), {"bound": 0}, "bound"),
        (range(3), {"min_contributors": 0}, "min_contributors"),
        (range(3), {"min_sites": 4}, "min_sites"),
        (range(4), {"min_sites": 2}, "below min_contributors"),
    ],
)
def test_bad_settings(sites, options, message):
    with pytest.raises(sf.StudyError, match=message):
        sf.SecureAggregator(sites, **options)


def test_keys_that_read_alike_are_duplicates():
    with pytest.raises(sf.InputError, match="duplicate site '1'"):
        sf.secure_sum({1: 0, "1": 0, 2: 0})


@pytest.mark.parametrize("sites", [1, 2])
def test_min_contributors_can_be_lowered(backend, sites):
    assert sf.secure_sum([2.5] * sites, backend, min_contributors=sites).value == 2.5 * sites


def test_a_run_keeps_its_contributors(backend):
    aggregator = sf.SecureAggregator(list("abcdefg"), backend, min_sites=3)
    three = {"g": 4, "a": 1, "c": 2}
    first = aggregator.sum(three)
    assert (first.value, first.contributors, first.mean) == (7, ("a", "c", "g"), 7 / 3)
    with pytest.raises(sf.CohortError, match=r"differ.*by 'b'"):
        aggregator.sum(three | {"b": 8})
    assert aggregator.sum(three).value == 7
    aggregator.new_run()
    assert aggregator.sum(three | {"b": 8}).value == 15


def test_faulty_data_do_not_pass_for_an_absent_site():
    with pytest.raises(sf.RefusalError, match=r"'3'.*NaN"):
        sf.secure_sum([1, 2, 3, math.nan], min_sites=3)


def test_nothing_is_printed_and_no_input_is_changed(backend, capfd):
    inputs = [{"w": np.random.default_rng(k).normal(size=(3, 400))} for k in range(3)]
    before = copy.deepcopy(inputs)
    sf.secure_sum(inputs, backend, [1, 2, 3.5])
    assert all(np.array_equal(now["w"], then["w"]) for now, then in zip(inputs, before, strict=True))
    assert capfd.readouterr() == ("", "")


def test_the_transcript_holds_the_real_messages():
    aggregator = sf.SecureAggregator(["a", "b", "c"], "ckks", record=True)
    aggregator.sum([1, 2, 3])
    assert [(record.kind, record.sender, record.recipient) for record in aggregator.transcript[4:]] == [
        ("ask", "coordinator", "c"),
        ("upload", "c", "coordinator"),
        ("collect", "coordinator", "key holder"),
        ("reply", "key holder", "coordinator"),
    ]
    assert len(aggregator.transcript[1].data) > 65536


def test_secagg_is_suggested_where_shamir_would_be_slow():
    with pytest.raises(sf.SecureFedWarning, match=r"slow for 10 sites × 3,000,000 values; backend=.secagg."):
        sf.SecureAggregator(range(10)).sum([np.broadcast_to(0.0, 3 * 10**6)] * 10)
