import subprocess
import sys

import numpy as np
import pytest

import securefed as sf
from securefed.audit import record
from securefed.audit.output_attacks.power_sums import check_power_sums
from securefed.audit.output_attacks.recurring import nearly_isolated
from tests.audit import deviation_leaks, pipelines, unseen, unseen_deviations
from tests.support import Deployment, Parties, from_edges, simulated

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def audited(run, *arguments, **options):
    with record() as recording:
        run(*arguments, **options)
    return recording.audit()


def failures(report):
    return {finding.check for finding in report.findings if finding.status == "failed"}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("method", ["tensor", "ishc", "hc", "score", "pc", "vote"])
def test_solvers_receive_sums_only(backend, method):
    tables = from_edges("ac bc", 200, noise="exponential")
    run = (
        sf.fed_ishc
        if method in ("tensor", "ishc", "hc")
        else lambda sites, **given: sf.fed_ece(sites, "a", "c", **given)
    )
    expected = {"sums-only"} if backend.name == "plaintext" else set()
    assert failures(audited(run, tables, backend=backend, method=method)) == expected | (
        {"unanimity"} if method == "vote" else set()
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("sizes", [(10, 10, 10), (8, 10, 12)])
def test_a_small_table_comes_back_from_its_moments_unless_the_rules_are_on(sizes):
    tables = [table[:size] for table, size in zip(simulated(size=20, density=0.1, rows=12)[1], sizes, strict=True)]
    report = audited(sf.fed_ishc, tables, max_release_ratio=None, min_rows=4)
    assert report["moments"].status == "failed"
    assert int(report["moments"].detail.split()[0]) >= (30 if sizes[0] == 10 else 10)
    with record() as recording, pytest.raises(sf.InputError, match="released numbers"):
        sf.fed_ishc(tables, min_rows=4)
    assert {observed.statistic for observed in recording.sums} == {"flow", "counts", "tails", "screening"}


@pytest.mark.slow
@pytest.mark.parametrize("run", [sf.fed_ishc, lambda sites, **rules: sf.fed_ece(sites, "x0", "x1", **rules)])
def test_one_person_among_5000_comes_back_unless_the_rules_are_on(run):
    tables = [table.assign(rare=0) for table in simulated(size=8, sites=5, rows=1000)[1]]
    tables[3].loc[17, "rare"] = 1
    report = audited(run, tables, min_differing=0)
    assert failures(report) == {"rare-column", "dominant-row", "contributors", "small-counts"}
    assert report["rare-column"].detail == "1 row came back through 'rare'"
    with record() as recording, pytest.raises(sf.InputError, match="rare values"):
        run(tables)
    assert [observed.statistic for observed in recording.sums] == ["flow", "counts"]


def test_thin_cells_and_row_counts():
    tables = [table.drop(columns=name) for table, name in zip(from_edges("ab bc cd", sites=4), "abcd", strict=True)]
    report = audited(sf.fed_ishc, tables, min_contributors=2)
    assert failures(report) == {"contributors", "row-counts"}
    assert report["row-counts"].detail.endswith("'0', '1', '2', '3'")


def test_zero_weights_leave_too_few_contributors():
    assert failures(audited(sf.secure_sum, [1.5, 2, 3], weights=[0, 0, 7])) == {"contributors"}


@pytest.mark.parametrize(
    ("cohorts", "leaks"),
    [(["abcd", "abc"], True), (["abc", "abd", "acd", "bcd"], True), (["abc", "cde"], False), (["abcde", "abc"], False)],
)
def test_combinations_of_sums(cohorts, leaks):
    inputs = dict(zip("abcde", np.random.default_rng(0).normal(size=(5, 3)), strict=True))
    report = audited(lambda: [sf.secure_sum([inputs[site] for site in cohort]) for cohort in cohorts])
    assert failures(report) == ({"isolation"} if leaks else set())


def test_equal_inputs_are_no_false_alarm_and_recording_leaves_no_trace():
    aggregator = sf.SecureAggregator(list("abc"))
    assert audited(aggregator.sum, [1, 1, 1]).passed
    assert aggregator.transcript == []


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("name", pipelines.LEAKY)
def test_a_leaky_pipeline_trips_its_check(name):
    pipeline, check = pipelines.LEAKY[name]
    assert check in failures(audited(pipeline))


@pytest.mark.parametrize("pipeline", unseen.PIPELINES)
def test_a_leaky_pipeline_from_another_hand_fails(pipeline):
    assert not audited(pipeline).passed


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("pipeline", [*deviation_leaks.PIPELINES, *unseen_deviations.PIPELINES])
def test_inputs_that_nearly_recur_and_power_sums_are_found(pipeline):
    with record() as recording:
        pipeline()
    assert next(nearly_isolated(recording.sums), None) or check_power_sums(recording.sums)[0] == "failed"
    assert failures(recording.audit()) & {"isolation", "power-sums"}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "pipeline",
    [
        *pipelines.SOUND.values(),
        *unseen.SOUND_PIPELINES,
        *deviation_leaks.SOUND_PIPELINES,
        *unseen_deviations.SOUND_PIPELINES,
    ],
)
def test_a_sound_pipeline_passes(pipeline):
    audited(pipeline).assert_passed()


def test_a_failure_shows_what_was_recovered_and_how():
    inputs = [[1.5, 20], [2, 31], [3, 42], [4.25, 53]]
    report = audited(lambda: [sf.secure_sum(inputs[:count]) for count in (4, 3)])
    assert report["isolation"].detail == "+1 × sum 1 -1 × sum 2 gives the input of '3': [4.25, 53]"


def test_sums_through_a_folder_are_recorded_once_however_often_they_are_resumed(tmp_path):
    with record() as recording:
        Deployment(tmp_path, "plaintext").run()
    assert [observed.statistic for observed in recording.sums] == [
        "flow",
        "counts",
        "counts",
        "screening",
        "cumulants",
        "fit check",
    ]
    assert (failures(report := recording.audit()), report["recorded"].status) == ({"sums-only"}, "passed")


def test_a_sum_that_was_not_seen_whole_is_reported():
    parties = Parties()
    requests = parties.deliver(parties.answers(parties.ask()))
    report = audited(lambda: (parties.finish(requests), sf.secure_sum([1.5, 2, 3])))
    assert "NOT ALL COULD BE EXAMINED" in str(report)
    with pytest.raises(AssertionError, match="'a', 'b', 'c' answered a sum of 'values' in another process"):
        report.assert_passed()
    report.assert_passed(allow=["recorded"])


def test_an_empty_recording_cannot_pass():
    with pytest.raises(sf.InputError, match="no sum was recorded"):
        audited(lambda: None)


@pytest.mark.slow
def test_the_fixture_works_in_another_project(tmp_path):
    (tmp_path / "test_pipeline.py").write_text(
        "import pytest, securefed as sf\n"
        "@pytest.mark.parametrize('backend', ['shamir', 'plaintext'])\n"
        "def test_pipeline(leakage_audit, backend):\n"
        "    with leakage_audit():\n"
        "        sf.secure_sum([1.5, 2, 3], backend)\n"
        "def test_backend(leakage_audit):\n"
        "    leakage_audit.backend('masking')\n"
    )
    ran = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 2 passed" in ran.stdout
    assert "recovered the input of" in ran.stdout
