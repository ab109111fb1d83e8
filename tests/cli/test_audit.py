import json

import pytest

import securefed as sf
from tests.linked.support import linked_model
from tests.support import from_edges


@pytest.mark.slow
def test_the_exit_status_says_whether_there_is_a_leak(run):
    assert "no leak found" in run("audit", "--backend", "masking").out
    report = json.loads(run("audit", "--backend", "plaintext", "--json", status=1).out)
    assert not report["passed"]
    assert {check["status"] for check in report["checks"]} == {"passed", "failed", "not applicable"}


@pytest.mark.slow
def test_the_sums_of_the_users_own_files_are_audited(run):
    for name, table in zip("abc", from_edges("xy yz"), strict=True):
        table.to_csv(f"{name}.csv")
    assert "failed  unanimity" in run("audit", "a.csv", "b.csv", "c.csv", "--method", "vote", status=1).out


@pytest.mark.parametrize(
    "arguments", [[], ["site0.csv", "site1.csv"], ["site0.csv", "site1.csv", "--method", "score", "--blur"]], ids=str
)
def test_linked_tables_are_audited(run, monkeypatch, arguments):
    monkeypatch.setattr(sf.audit, "audit_backend", lambda *_, **__: sf.audit.Report("a backend", ()))  # it is slow
    for site, table in linked_model(size=4, sites=2, rows=400).items():
        table.to_csv(f"{site}.csv", index=False)
    report = json.loads(run("audit", *arguments, "--link", "mrn", "--json").out)
    assert {"masks", "hidden-moments"} <= {check["check"] for check in report["checks"] if check["status"] == "passed"}
