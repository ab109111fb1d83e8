import subprocess
import sys

import numpy as np
import pytest

import securefed as sf
from securefed.audit import record
from tests.support import from_edges, simulated

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def audited(run, *arguments, **options):
    with record() as recording:
        run(*arguments, **options)
    return recording.audit()


def failures(report):
    return {finding.check for finding in report.findings if finding.status == "failed"}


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


@pytest.mark.parametrize("sizes", [(10, 10, 10), (8, 10, 12)])
def test_a_small_table_comes_back_from_its_moments_unless_the_rules_are_on(sizes):
    tables = [table[:size] for table, size in zip(simulated(size=20, density=0.1, rows=12)[1], sizes, strict=True)]
    report = audited(sf.fed_ishc, tables, max_release_ratio=None, min_rows=4)
    assert report["moments"].status == "failed"
    assert int(report["moments"].detail.split()[0]) >= (30 if sizes[0] == 10 else 10)
    with record() as recording, pytest.raises(sf.InputError, match="released numbers"):
        sf.fed_ishc(tables, min_rows=4)
    assert {observed.statistic for observed in recording.sums} == {"counts", "screening"}


@pytest.mark.parametrize("run", [sf.fed_ishc, lambda sites, **rules: sf.fed_ece(sites, "x0", "x1", **rules)])
def test_one_person_among_5000_comes_back_unless_the_rules_are_on(run):
    tables = [table.assign(rare=0) for table in simulated(size=8, sites=5, rows=1000)[1]]
    tables[3].loc[17, "rare"] = 1
    report = audited(run, tables, min_differing=0)
    assert (failures(report), report["rare-column"].detail) == ({"rare-column"}, "1 row came back through 'rare'")
    with record() as recording, pytest.raises(sf.InputError, match="rare values"):
        run(tables)
    assert [observed.statistic for observed in recording.sums] == ["counts"]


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


def test_an_empty_recording_cannot_pass():
    with pytest.raises(sf.InputError, match="no sum was recorded"):
        audited(lambda: None)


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
