"""What the coordinator can read from the moments of linked tables, and a site from a published result."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import securefed as sf
from securefed.analysis.linked import result_noise, weights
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


def test_weights_stay_while_nothing_changes_and_have_the_variance_that_results_allow_for():
    patients = [str(number) for number in range(20_000)]
    for level in (1, 10, weights.HIGHEST_LEVEL):
        drawn = weights.roots(b"secret", level, b"rows", patients).astype(float) ** 4
        assert (drawn / drawn.mean()).var() == pytest.approx(weights.variance(level), rel=0.05)
        assert drawn.max() <= weights.largest_root(level) ** 4
    same, other_rows, other_table = (
        weights.roots(secret, 10, rows, patients) for secret, rows in ((b"s", b"1"), (b"s", b"2"), (b"t", b"1"))
    )
    assert np.corrcoef([same, other_rows, other_table])[0, 1:] == pytest.approx([0.5, 0], abs=0.03)


# What a site can learn from a result


def test_a_result_holds_no_moments():
    """Every number in the file is a count, or belongs to an edge or a coefficient."""
    tables = two_sites({f"u{k}": np.random.default_rng(k + 1).uniform(size=ROWS) for k in range(6)}, {})
    found = sf.fed_ishc(tables, link="mrn")
    floats = []
    json.loads(json.dumps(found.to_dict()), parse_float=lambda text: floats.append(float(text)))
    assert set(floats) <= {*found.adjacency_matrix.ravel(), *found.std_errors.ravel(), *found.mixing_matrix.ravel()}
    assert len(set(floats)) <= 2 + 2 * len(found.edges) < 10


def cases_from_coefficients(own, coefficients, weights_of_rows):
    """As the first site: try every pair of patients as the only two cases, and return the pair that fits best."""
    design = np.column_stack([np.ones(len(own)), own])
    influence = np.linalg.solve((design.T * weights_of_rows) @ design, design.T * weights_of_rows)[1:].T
    pairs = np.array(list(combinations(range(len(own)), 2)))
    return set(pairs[np.square(influence[pairs].sum(axis=1) - coefficients).sum(axis=1).argmin()])


@pytest.mark.parametrize(("share", "expected"), [(0, {6}), (result_noise.SHARE_OF_WEIGHTS, {0, 1})])
def test_a_site_that_knows_the_weights_names_the_cases_only_without_the_coordinators_noise(
    share, expected, monkeypatch
):
    """Ten cases are too many to search for here. So the site is told eight of them, and looks for the other two."""
    monkeypatch.setattr(result_noise, "SHARE_OF_WEIGHTS", share)
    drawn, roots = [], weights.roots
    monkeypatch.setattr(weights, "roots", lambda *asked: drawn.append(roots(*asked)) or drawn[-1])
    named = 0
    for seed in range(3):
        generator = np.random.default_rng(seed + 10)
        own = {f"u{k}": generator.uniform(-1, 1, ROWS) for k in range(4)}
        tables = two_sites(own, {"case": flag(ROWS, range(10))}, seed)
        published = effect(tables, *own, outcome="case").coefficients["estimate"].to_numpy()
        columns, of_rows = tables["first"].sort_values("mrn")[["x", *own]].to_numpy(), drawn[-1].astype(float) ** 4
        design = np.column_stack([np.ones(ROWS), columns])
        known = np.linalg.solve((design.T * of_rows) @ design, (design.T * of_rows) @ flag(ROWS, range(8)))[1:]
        named += len(cases_from_coefficients(columns, published - known, of_rows) & {8, 9})
    assert named in expected


def test_a_heavy_tail_gets_no_robust_error_since_that_would_show_its_patients_residual():
    values = np.random.default_rng(1).uniform(-1, 1, ROWS)
    values[0] = 3.5
    tables = two_sites({"w": values}, {})
    found = effect(tables, "w")
    assert found.details.errors == "robust"
    assert found.coefficients["std_error"].isna().tolist() == [False, True]
    assert sf.fed_ece(tables, "w", "y", adjustment_set=[], link="mrn", blur=True).details.errors == "classical"


def test_an_arm_without_events_is_not_shown():
    tables = two_sites({"arm": flag(ROWS, range(100))}, {"died": flag(ROWS, range(200, 400))})
    found = sf.fed_ece(tables, "arm", "died", adjustment_set=[], link="mrn", blur=True)
    assert found.arms["events"].isna().all()
