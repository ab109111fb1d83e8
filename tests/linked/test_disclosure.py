"""What the coordinator can read from the moments of linked tables, and a site from a published result."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import nnls
from scipy.special import ndtr

import securefed as sf
from securefed.analysis.linked import matching, result_noise, weights
from securefed.analysis.linked.session import LinkedSession
from tests.linked.support import Linked, cut, flag, joined, with_identifiers

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
ROWS = 600


def two_sites(at_first, at_second, seed=0):
    """The first site has x, and the second y and z, each beside the given columns."""
    x, y, z = np.random.default_rng(seed).uniform(-1, 1, (3, ROWS))
    everyone = with_identifiers(pd.DataFrame({"x": x, "y": x + y, "z": z} | at_first | at_second))
    return cut(everyone, {"first": ["x", *at_first], "second": ["y", "z", *at_second]}, share=1)


def discover(tables, **options):
    return sf.fed_ishc(tables, link="mrn", blur=True, **options)


def effect(tables, *covariates, outcome="y", **options):
    return sf.fed_ece(tables, "x", outcome, adjustment_set=covariates, link="mrn", **{"blur": True} | options)


def released(result):
    return [release.what for release in result.disclosure.released if release.what.startswith("the covariance")]


@pytest.fixture
def sessions(monkeypatch):
    """The coordinator's sessions, in which a test can look at what was opened."""
    seen, match = [], LinkedSession.match
    monkeypatch.setattr(LinkedSession, "match", lambda self, **asked: seen.append(self) or match(self, **asked))
    return seen


# The rules


def test_a_value_that_is_rare_only_among_the_matched_patients_is_refused():
    tables = two_sites({"f": flag(ROWS, range(40))}, {})
    tables["second"] = tables["second"].query("mrn >= 'M000037'")
    with pytest.raises(sf.InputError, match=r"rare values.*'f'"):
        effect(tables, "f", blur=False)


def test_flags_at_two_sites_that_differ_for_one_patient_are_refused_before_the_covariance(sessions):
    tables = two_sites({"assigned": flag(ROWS, range(300))}, {"received": 1 - flag(ROWS, range(301))})
    with pytest.raises(sf.InputError, match="'assigned', 'received' say the same"):
        effect(tables, "assigned", "received")
    assert np.isnan(sessions[0].moments.scatter[0]).all()
    assert "would refuse" in effect(tables, "assigned", "received", blur=False).warnings[0]


@pytest.mark.parametrize(
    ("second", "third", "expected"),
    [
        (range(150, 450), range(0, ROWS, 2), "the covariance, all third moments and all fourth moments"),
        (range(299, 500), range(0, ROWS, 2), "the covariance, pairwise third moments and pairwise fourth moments"),
        (range(150, 450), [*range(75, 151), *range(375, 525)], "the covariance, all third moments and pairwise fourth"),
    ],
)
def test_flags_that_share_one_patient_keep_the_moments_closed_that_would_show_the_row(second, third, expected):
    tables = two_sites({"f": flag(ROWS, range(300))}, {"g": flag(ROWS, second), "h": flag(ROWS, third)})
    (found,) = released(discover(tables))
    assert found.startswith(expected)


def test_a_column_that_is_mostly_zero_counts_as_a_flag():
    tables = two_sites({"packs": flag(ROWS, range(100)) * np.linspace(20, 60, ROWS)}, {"g": flag(ROWS, range(99, 300))})
    assert "pairwise third" in released(discover(tables))[0]


def test_a_rare_value_among_few_keeps_the_moments_closed_whose_powers_would_isolate_it():
    with pytest.raises(sf.InputError, match="'score' has few values"):
        discover(two_sites({"score": np.append(2, np.arange(ROWS - 1) % 2)}, {}))
    found = discover(two_sites({"score": np.append(3, np.arange(ROWS - 1) % 3)}, {}))
    assert released(found) == ["the covariance and all third moments"]


def test_measurements_at_two_sites_that_agree_for_all_but_a_few_patients_are_refused():
    kg = np.random.default_rng(1).uniform(50, 100, ROWS)
    with pytest.raises(sf.InputError, match="'kg', 'copy' nearly determine each other"):
        effect(two_sites({"kg": kg}, {"copy": kg + 10 * flag(ROWS, range(5))}), "kg", "copy")
    with pytest.raises(sf.InputError, match="'kg', 'lb' are duplicated or collinear"):
        discover(two_sites({"kg": kg}, {"lb": 2.2 * kg}))


def test_a_category_cannot_be_held_fixed_beside_a_rare_combination():
    ward = np.repeat(["a", "b", "c"], ROWS // 3)
    with pytest.raises(sf.InputError, match=r"combination of 'f', 'ward' may single out"):
        discover(two_sites({"f": flag(ROWS, [*range(100), *range(200, 300), 500])}, {"ward": ward}), given="ward")


def test_an_effect_opens_no_higher_moment_and_so_needs_no_step_down(sessions):
    found = effect(two_sites({"f": flag(ROWS, range(300))}, {"g": flag(ROWS, range(299, 500))}), "f", "g")
    assert (found.details.errors, released(found)) == ("robust", ["the covariance"])
    moments = sessions[0].moments
    assert np.array_equal(np.isnan(moments.raw(moments.plan.cells)), np.count_nonzero(moments.plan.cells, axis=1) > 2)


def test_an_extreme_value_steps_down_or_is_refused():
    values = np.random.default_rng(1).uniform(-1, 1, ROWS)
    values[0] = 3
    assert released(discover(two_sites({"w": values}, {}))) == ["the covariance and all third moments"]
    values[0] = 30
    with pytest.raises(sf.InputError, match=r"extreme values.*'w'"):
        effect(two_sites({"w": values}, {}), "w")


@pytest.mark.parametrize("analysis", [discover, lambda tables: effect(tables, "kg", "lb")])
def test_a_patient_who_is_extreme_only_across_sites_is_refused(analysis, sessions):
    generator = np.random.default_rng(1)
    kg = generator.uniform(50, 100, ROWS)
    lb = kg * 2.2 + generator.normal(0, 0.3, ROWS)
    lb[kg.argmin()] = 200
    with pytest.raises(sf.InputError, match="combination with 'kg', 'lb'"):
        analysis(two_sites({"kg": kg}, {"lb": lb}))
    assert sessions[0].opened.third != "full"


def test_a_site_refuses_weights_with_too_little_noise(tmp_path, monkeypatch):
    study = Linked(tmp_path, two_sites({}, {}))
    plan = LinkedSession.plan
    monkeypatch.setattr(LinkedSession, "plan", lambda *args, **named: without_noise(plan(*args, **named)))
    with pytest.raises(sf.RefusalError, match="does not allow"):
        sf.fed_ece(study.connection(), "x", "y", adjustment_set=[])


def without_noise(plan):
    return type(plan)(plan.terms, plan.is_full, plan.allows_combinations, 1)


# Differences of totals


def explained(guesses, truths):
    return np.corrcoef(guesses, truths)[0, 1] ** 2


@pytest.mark.parametrize(("blur", "least", "most"), [(False, 0.99, 1.01), (True, 0, 0.3)])
def test_moments_before_and_after_a_new_patient_give_the_row_only_if_they_are_exact(blur, least, most, sessions):
    guesses, truths = [], []
    for seed in range(12):
        tables = two_sites({}, {}, seed)
        for rows in (ROWS - 1, ROWS):
            effect({**tables, "first": tables["first"].sort_values("mrn")[:rows]}, blur=blur)
        before, after = (
            session.moments.scatter[0, 1] * session.profile.scales.scale.prod() for session in sessions[-2:]
        )
        centred = joined(tables | {"first": tables["first"].sort_values("mrn")})[["x", "y"]]
        guesses.append(after - before)
        truths.append((centred - centred.mean()).iloc[-1].prod())
    assert least <= explained(guesses, truths) <= most


@pytest.mark.slow
def test_two_questions_on_flags_that_differ_for_one_patient_do_not_give_the_row(tmp_path, sessions):
    guesses, truths = [], []
    for seed in range(10):
        tables = two_sites({"a": flag(ROWS, range(300)), "b": flag(ROWS, range(301))}, {}, seed)
        (tmp_path / str(seed)).mkdir()
        study = Linked(tmp_path / str(seed), tables, seed)
        sums = []
        for name in "ab":
            sf.fed_ece(study.connection(), name, "y", adjustment_set=[], errors="classical")
            moments = sessions[-1].moments
            sums.append(moments.raw(np.array([[1, 2]]))[0] * sessions[-1].profile.scales.scale.prod())
        guesses.append(sums[1] - sums[0])
        truths.append(tables["second"].set_index("mrn").loc["M000300", "y"])
    assert explained(guesses, truths) < 0.6


def test_weights_have_the_variance_that_results_allow_for_and_layers_that_questions_share():
    patients = np.arange(20_000, dtype=np.uint64)
    for level in (1, 10, weights.HIGHEST_LEVEL):
        drawn = weights.draw(b"secret", level, "ab", patients)
        assert (drawn / drawn.mean()).var() == pytest.approx(weights.variance(level), rel=0.1)
        assert 1 <= drawn.min() < drawn.max() <= weights.LARGEST_WEIGHT
    asked = [(b"s", 10, "ab"), (b"s", 10, "ba"), (b"s", 10, "ac"), (b"s", 10, "abc"), (b"s", 9, "ab"), (b"t", 10, "ab")]
    correlations = np.corrcoef([weights.draw(*question, patients) for question in asked])[0]
    assert correlations == pytest.approx([1, 1, 0.25, 0, 0, 0], abs=0.03)


# What a site can learn from a result


def test_a_result_holds_no_moments():
    """Every number in the file is a count, or belongs to an edge or a coefficient."""
    tables = two_sites({f"u{k}": np.random.default_rng(k + 1).uniform(size=ROWS) for k in range(6)}, {})
    found = sf.fed_ishc(tables, link="mrn")
    floats = []
    json.loads(json.dumps(found.to_dict()), parse_float=lambda text: floats.append(float(text)))
    assert set(floats) <= {*found.adjacency_matrix.ravel(), *found.std_errors.ravel(), *found.mixing_matrix.ravel()}
    assert len(set(floats)) <= 2 + 2 * len(found.edges) < 10


def most_likely_cases(own, results, weights_of_rows):
    """As the first site: solve the published slopes for the outcome, and return the ten patients with most of it."""
    design, equations = np.column_stack([np.ones(len(own)), own]), []
    for of_rows in weights_of_rows:
        equations.append(np.linalg.solve((design.T * of_rows) @ design, design.T * of_rows)[1:])
    slopes = np.concatenate([result.coefficients["estimate"] for result in results])
    outcome, _ = nnls(np.vstack([*equations, np.ones(len(own))]), np.append(slopes, 10), maxiter=10**5)
    return set(np.argsort(outcome)[-10:])


def test_results_after_many_updates_name_the_cases_only_to_someone_who_knows_the_weights(monkeypatch):
    """That is why the key holder draws the weights, and the sites hold only shares of them."""
    generator, results, known_weights = np.random.default_rng(1), [], []
    own = {f"u{k}": generator.uniform(-1, 1, ROWS) for k in range(7)}
    tables = two_sites(own, {"case": flag(ROWS, range(10))})
    rows, drawn, draw, used_rows = [], [], weights.draw, matching.used_rows
    monkeypatch.setattr(matching, "used_rows", lambda *asked: rows.append(used_rows(*asked)) or rows[-1])
    monkeypatch.setattr(weights, "draw", lambda *asked: drawn.append(draw(*asked)) or drawn[-1])
    for update in range(12):
        drawn.clear()
        updated = pd.concat([tables["second"], pd.DataFrame({"mrn": [f"N{update}"], "case": 0})])
        results.append(effect(tables | {"second": updated}, *own, outcome="case", errors="classical", max_traffic=0))
        known_weights.append(np.concatenate(drawn)[np.argsort(rows[-1])])
    columns = tables["first"].sort_values("mrn")[["x", *own]].to_numpy()
    assert most_likely_cases(columns, results, known_weights) == set(range(10))
    assert len(most_likely_cases(columns, results, np.ones((12, ROWS))) & set(range(10))) <= 2


def test_a_far_value_widens_its_robust_error_by_a_secret_amount():
    ratios = []
    for seed in range(8):
        tables = two_sites({"w": np.append(3.5, np.random.default_rng(seed + 9).uniform(-1, 1, ROWS - 1))}, {}, seed)
        found, exact = (effect(tables, "w", blur=blur).coefficients["std_error"] for blur in (True, False))
        ratios.append(found / exact)
    (least_of_x, least_of_w), (most_of_x, most_of_w) = np.min(ratios, axis=0), np.max(ratios, axis=0)
    assert 0.97 < least_of_x < most_of_x < 1.15
    assert 0.95 < least_of_w < most_of_w - 0.4


def test_an_outlying_outcome_is_refused_if_the_slopes_would_spell_out_its_patients_covariates():
    own = {f"u{k}": np.random.default_rng(k + 1).uniform(-1, 1, ROWS) for k in range(12)}
    tables = two_sites(own, {})
    tables["second"].loc[0, "y"] = 10
    assert effect(tables, "u0").coefficients["std_error"].notna().all()
    with pytest.raises(sf.InputError, match="so far from the rest in 'y'"):
        effect(tables, *own)


@pytest.mark.parametrize("event", [0, 1])
def test_noise_in_a_count_is_like_moving_patients_for_the_slope_its_error_and_the_arms(event, monkeypatch):
    """So no two numbers of a result, or of the results for both events, can be solved for the true count."""
    monkeypatch.setattr(weights, "draw", lambda secret, level, columns, patients: np.ones(len(patients), int))
    monkeypatch.setattr(weights, "level_for", lambda variance: 1)
    monkeypatch.setattr(weights, "variance", lambda level: 0)
    monkeypatch.setattr(result_noise.ResultNoise, "_uniform", lambda self, *purpose: ndtr(2))

    def ask(first_death, **options):
        died = flag(ROWS, range(first_death, first_death + 50))
        tables = two_sites({"arm": flag(ROWS, range(200))}, {"died": died})
        return sf.fed_ece(tables, "arm", "died", adjustment_set=[], event=event, link="mrn", **options)

    noisy, moved = ask(185, blur=True), ask(182)
    assert noisy.arms["events"].tolist() == moved.arms["events"].tolist()
    noisy, moved = noisy.effects.iloc[0], moved.effects.iloc[0]
    assert noisy.effect == pytest.approx(moved.effect)
    of_noise = 1.5 / (200 * 400 / ROWS)
    assert noisy.std_error**2 == pytest.approx(moved.std_error**2 + of_noise**2, rel=0.005)


def test_an_arm_without_events_is_not_shown():
    tables = two_sites({"arm": flag(ROWS, range(100))}, {"died": flag(ROWS, range(200, 400))})
    found = sf.fed_ece(tables, "arm", "died", adjustment_set=[], link="mrn", blur=True)
    assert found.arms["events"].isna().all()
