"""Private sums of arrays."""

import numpy as np
import pytest

import securefed as sf
from securefed.audit import record
from tests.privacy.support import DELTA
from tests.support import BACKENDS, Parties, quick


def budget(epsilon=1, **settings):
    return sf.Privacy(epsilon, DELTA, **{"sensitivity": 1} | settings)


@pytest.mark.parametrize("name", [name for name in BACKENDS if name != "plaintext"])
def test_each_secure_backend_gives_the_total_with_the_stated_noise(name):
    inputs = [{"counts": np.full(100, 1000 * site), "sum": -2.5} for site in range(1, 6)]
    total = sf.secure_sum(inputs, quick(name), privacy=budget())
    noise = (total.value["counts"] - 15_000) / total.noise_std
    assert abs(noise.mean()) < 0.35
    assert 0.75 < noise.std() < 1.25
    assert "Differential privacy: ε = 1 and δ = 1e-06" in str(total.disclosure)


def test_it_is_off_by_default():
    total = sf.secure_sum([1, 2, 3])
    assert (total.value, total.noise_std, total.disclosure.privacy) == (6, 0, None)


@pytest.mark.parametrize(("backend", "sites", "colluders"), [("shamir", 10, 4), ("masking", 3, 1), ("masking", 9, 4)])
def test_by_default_fewer_than_half_may_collude(backend, sites, colluders):
    assert sf.secure_sum([0] * sites, backend, privacy=budget()).disclosure.privacy.colluders == colluders


def test_no_more_may_collude_than_the_backend_withstands():
    assert sf.secure_sum([0] * 9, threshold=3, privacy=budget()).disclosure.privacy.colluders == 2
    with pytest.raises(sf.StudyError, match="withstands at most 2"):
        sf.secure_sum([0] * 9, threshold=3, privacy=budget(colluders=3))


@pytest.mark.parametrize("backend", ["shamir", "secagg"])
def test_the_fewest_contributors_still_add_enough_noise(backend):
    curator = sf.secure_sum([0] * 3, privacy=budget(colluders=0)).noise_std
    aggregator = sf.SecureAggregator(list("abcdefg"), backend, min_sites=5, privacy=budget(colluders=2))
    total = aggregator.sum(dict.fromkeys("abcde", np.zeros(4000)))
    assert total.value.std() * (3 / 5) ** 0.5 == pytest.approx(curator, rel=0.04)


def test_the_parts_of_a_long_sum_have_independent_noise(monkeypatch):
    monkeypatch.setattr("securefed.protocol.coordinator.schedules.Schedule.count_parts", lambda *_: 3)
    total = sf.secure_sum([np.zeros(3000)] * 3, privacy=budget())
    assert len(set(total.value)) > 2990


def test_an_aggregator_has_one_budget_for_all_its_sums():
    aggregator = sf.SecureAggregator(list("abc"), privacy=budget(2, shares=3))
    totals = [aggregator.sum([1, 2, 3]) for _ in range(3)]
    spent = [total.disclosure.privacy.budget.spent for total in totals]
    assert len({float(total.value) for total in totals}) == 3
    assert 2 / 3 < spent[0] < spent[1] < spent[2] == pytest.approx(2)
    aggregator.new_run()
    with pytest.raises(sf.RefusalError, match=r"nothing is left.*shares"):
        aggregator.sum([1, 2, 3])


def test_no_upload_is_exact():
    with record() as recording:
        total = sf.secure_sum([np.arange(50)] * 4, privacy=budget())
    assert recording.audit().passed
    assert not (total.value == 4 * np.arange(50)).any()


@pytest.mark.parametrize("value", [1e300, -(10**400), np.float32(1e38)])
def test_a_value_past_the_bound_is_clipped_since_a_refusal_would_show_it(value):
    with pytest.warns(sf.SecureFedWarning, match="clipped"):
        total = sf.secure_sum([value, 0, 0], bound=1000, privacy=budget())
    assert abs(abs(total.value) - 1000) < 5 * total.noise_std


@pytest.mark.parametrize(("epsilon", "sensitivity"), [(1e-3, 1e100), (1e12, 1e-9), (1e-3, 1e-9)])
def test_the_encoding_has_room_for_any_noise(epsilon, sensitivity):
    total = sf.secure_sum([[1e6, -1e6]] * 3, bound=1e6, privacy=budget(epsilon, sensitivity=sensitivity))
    assert (np.abs(np.array(total.value) - [3e6, -3e6]) <= 5 * total.noise_std).all()


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda: sf.secure_sum([1, 2, 3], "plaintext", privacy=budget()), "plaintext"),
        (lambda: sf.secure_sum([1, 2, 3], weights=[1, 1, 2], privacy=budget()), "weight"),
        (lambda: sf.secure_sum([1, 2, 3], privacy=sf.Privacy(1, DELTA)), "needs sensitivity"),
        (lambda: sf.secure_sum([1, 2, 3], privacy=budget(bounds={"x": (0, 1)})), "takes no bounds"),
        (lambda: sf.secure_sum([1, 2, 3], privacy=1.0), "Privacy"),
        (lambda: sf.SecureAggregator.for_models(list("abc"), privacy=budget()), "training cannot be private"),
        (lambda: budget(0), "epsilon"),
        (lambda: budget(float("nan")), "epsilon"),
        (lambda: budget("1"), "epsilon"),
        (lambda: sf.Privacy(1, 0), "delta"),
        (lambda: budget(sensitivity=0), "sensitivity"),
        (lambda: budget(shares=0), "shares"),
        (lambda: sf.Privacy(1, DELTA, bounds={"x": (1, 1)}), "bounds of 'x'"),
        (lambda: sf.Privacy(1, DELTA, bounds={"x": (0, float("inf"))}), "bounds of 'x'"),
    ],
)
def test_what_cannot_be_private_is_refused_by_name(run, cause):
    with pytest.raises(sf.SecureFedError, match=cause):
        run()


def test_a_private_study_is_stored_whole_and_its_budget_is_in_its_fingerprint():
    study = Parties(privacy=budget(shares=5)).study
    stored = study.to_json()
    assert sf.Study.from_json(stored).privacy == budget(shares=5, colluders=1)
    assert sf.Study.from_json(stored.replace('"shares": 5', '"shares": 4')).hash != study.hash
