"""Models as they are held: 8 bytes a parameter, with their buffers, constants, dtypes and labels."""

from collections import Counter, namedtuple
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import securefed as sf
from securefed import audit
from securefed.protocol.trained_models import WIDE, model_encoding
from tests.support import exact_total

EXAMPLES = [1_000_000, 3, 250_000]


def model(seed):
    generator = np.random.default_rng(seed)
    return {
        "weight": generator.normal(size=(300, 200)).astype(np.float32),
        "running_var": generator.uniform(1e-7, 1e7, 64).astype(np.float32),
        "batches": np.int64(10**9 + seed),
        "mask": np.triu(np.full((90, 90), -np.inf, np.float32), 1) + np.float32(seed),
        "floor": np.where(np.eye(70), np.finfo(np.float32).min, np.float32(0)),
        "older mask": np.triu(np.full((80, 80), -1e9, np.float32)),
        "flags": np.eye(3, dtype=bool),
    }


@pytest.mark.parametrize("backend", ["secagg", "shamir"])
def test_a_model_with_awkward_buffers(backend):
    models = [model(seed) for seed in range(3)]
    total = sf.SecureAggregator.for_models(range(3), backend).sum(models, EXAMPLES)
    mean = total.mean_like(models[0])
    for name, template in models[0].items():
        expected = np.average([np.float64(own[name]) for own in models], axis=0, weights=EXAMPLES)
        assert np.allclose(total.mean[name], expected, 1e-14, total.mean_error_bound), name
        assert (type(mean[name]), mean[name].dtype, mean[name].shape) == (
            type(template),
            template.dtype,
            template.shape,
        )
    assert (mean["batches"], total.value["mask"][0, 1], total.mean_error_bound < 1e-14) == (10**9, -np.inf, True)
    assert np.array_equal(mean["floor"], models[0]["floor"])


def test_a_parameter_takes_8_bytes():
    aggregator = sf.SecureAggregator.for_models(range(3), record=True)
    aggregator.sum([{"w": np.ones((500, 400), np.float32), "b": np.ones(500)}] * 3, EXAMPLES)
    assert sum(len(record.data) for record in aggregator.transcript) / 3 / 200_500 < 8.1


@given(st.integers(1, 1000))
def test_the_grids_fill_their_words_and_no_more(sites):
    assert 63 <= model_encoding(sites).bits(sites) <= 64
    assert WIDE.bits(sites) <= 128


@given(
    st.lists(st.floats(-100, 100, width=32), min_size=1, max_size=6),
    st.sampled_from([1, 3, 999_983, 2**29 - 1, 2**30 - 1, 0.1, 1e-3]),
)
def test_the_quick_product_of_a_float32_is_exact(values, weight):
    total = sf.secure_sum([np.float32(values)], "plaintext", [weight], min_contributors=1, resolution=2**-20)
    assert list(total.exact) == exact_total([values], [weight], Fraction(1, 2**20))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("weight", np.nan, "NaN"), ("weight", 1e9, "past the bound"), ("mask", 0, "-inf wherever the template does")],
)
def test_a_refusal_names_the_site_and_the_array(name, value, cause):
    models, aggregator = [model(seed) for seed in range(3)], sf.SecureAggregator.for_models(["a", "b", "c"])
    models[1][name][0, -1] = value
    with pytest.raises(sf.RefusalError, match=rf"site 'b' refused: the input\['{name}'\]: .*{cause}"):
        aggregator.sum(models, EXAMPLES)
    assert aggregator.sum([model(seed) for seed in range(3)], EXAMPLES).weight == sum(EXAMPLES)


def test_each_round_may_have_other_sites_but_needs_enough_with_examples():
    aggregator = sf.SecureAggregator.for_models(range(5), min_sites=4)
    assert aggregator.sum({0: 1.0, 1: 2.0, 2: 6.0, 3: np.nan}, {0: 1, 1: 1, 2: 1, 3: 0}).mean == 3
    assert aggregator.sum({1: 1.0, 2: 1.0, 3: 1.0, 4: 5.0}, dropouts=["1"]).mean == 2
    aggregator.new_run()
    with pytest.raises(sf.CohortError, match="only 2 of the sites that answered have examples"):
        aggregator.sum([1.0] * 5, [0, 7, 0, 9, 0])


def test_a_site_whose_examples_are_gone_counts_as_absent():
    everyone, most = (sf.SecureAggregator.for_models(list("abcd"), min_sites=least) for least in (4, 3))
    for aggregator in (everyone, most):
        assert aggregator.sum([1.0] * 4, [410, 733, 257, 93]).weight == 1493
    with pytest.raises(sf.CohortError, match="'d' had examples in an earlier round"):
        everyone.sum([1.0] * 4, [410, 733, 257, 0])
    assert most.sum([1.0] * 4, [410, 733, 257, 0]).contributors == ("a", "b", "c")
    assert everyone.sum([1.0] * 4, [410, 733, 257, 93]).weight == 1493


def test_a_site_that_had_no_examples_cannot_show_its_count_by_joining_in():
    aggregator = sf.SecureAggregator.for_models(list("abcd"))
    for _ in range(2):
        assert aggregator.sum([1.0] * 4, [410, 733, 257, 0]).weight == 1400
    with pytest.raises(sf.RefusalError, match=r"'d'.*no examples in an earlier round"):
        aggregator.sum([1.0] * 4, [410, 733, 257, 93])


@pytest.mark.parametrize("name", ["secagg", "shamir", "masking", "ckks"])
def test_holders_count_the_sites_with_examples_too(monkeypatch, name):
    monkeypatch.setattr("securefed.protocol.coordinator.stages.check_examples", lambda *_: None)
    with pytest.raises(sf.CohortError, match="only 2 of the sites"):
        sf.SecureAggregator.for_models(range(3), name).sum([1.0] * 3, [0, 7, 1], dropouts=["1"] * (name == "shamir"))


def test_the_audit_reads_both_grids():
    with audit.record() as recording:
        total = sf.SecureAggregator.for_models(range(3)).sum([model(seed) for seed in range(3)], [5, 6, 7])
    assert np.array_equal(recording.sums[0].flat_total[60_000:60_064], total.value["running_var"])
    assert recording.audit().passed


def test_mean_like_keeps_containers_and_labels():
    pair = namedtuple("Pair", "count rate")

    def values(k):
        frame = pd.DataFrame({"n": pd.array([k, 2 * k], "Int64"), "x": np.float32([0.5, k])}, ["p", "q"])
        return [frame, frame["x"].rename("dose"), pair(k, k / 2), (np.float16([k]), [[k, 0.5]])]

    found, expected = sf.secure_sum([values(k) for k in (1, 2, 6)]).mean_like(values(0)), values(3)
    pd.testing.assert_frame_equal(found[0], expected[0])
    pd.testing.assert_series_equal(found[1], expected[1])
    assert repr(found[2:]) == repr(expected[2:])


def test_constants_in_any_container_come_from_a_site_with_examples():
    lowest = float(np.finfo(np.float32).min)
    own = {"list": [0.0, -np.inf], "frame": pd.DataFrame({"x": [1.0, -np.inf]}), "both": np.array([-np.inf, lowest, 2])}
    idle = {"list": [np.inf, 0.0], "frame": pd.DataFrame({"x": [np.nan, 0]}), "both": np.zeros(3)}
    mean = sf.SecureAggregator.for_models(range(4)).sum([idle, own, own, own], [0, 1, 2, 3]).mean_like(own)
    assert repr(mean) == repr(own)


def test_mean_like_neither_adds_to_a_counter_nor_wraps():
    assert sf.secure_sum([Counter(a=2)] * 3).mean_like(Counter(a=2)) == Counter(a=2)
    for value, template in [(750, np.int8(0)), (2**53 + 1, np.int64(0)), (2, np.False_)]:
        with pytest.raises(sf.InputError, match="'n': the mean does not fit"):
            sf.secure_sum([{"n": value}] * 3, bound=2**60).mean_like({"n": template})


def test_mean_like_refuses_another_template():
    total = sf.secure_sum([pd.Series([1, 2], ["a", "b"])] * 3)
    for template in (pd.Series([0, 0], ["b", "a"]), np.zeros(3), {"a": 0}):
        with pytest.raises(sf.InputError, match="the template"):
            total.mean_like(template)


@pytest.mark.peers
def test_a_state_dict_goes_there_and_back():
    torch = pytest.importorskip("torch")

    def network(seed):
        torch.manual_seed(seed)
        net = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4))
        net.to(memory_format=torch.channels_last)(1e3 * torch.randn(5, 2, 6, 6))
        net.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1).bfloat16())
        net.register_parameter("gain", torch.nn.Parameter(torch.tensor([seed + 0.5], dtype=torch.bfloat16)))
        return net

    states, target = [network(seed).state_dict(keep_vars=True) for seed in range(3)], network(9)
    total = sf.SecureAggregator.for_models(range(3)).sum(states, torch.tensor([2, 1, 1]))
    target.load_state_dict(mean := total.mean_like(target.state_dict()))
    assert (type(mean), mean._metadata) == (type(states[0]), states[0]._metadata)
    for name, tensor in target.state_dict().items():
        first, second, third = (state[name].detach().double() for state in states)
        torch.testing.assert_close(tensor, ((2 * first + second + third) / 4).to(tensor.dtype))
        assert mean[name].dtype == tensor.dtype
