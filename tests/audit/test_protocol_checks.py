import pytest

import securefed as sf
from securefed.audit import audit_backend
from tests.audit import controls
from tests.support import quick, slow


@pytest.mark.parametrize("name", ["masking", *slow(["shamir"], ["paillier"], ["ckks"])])
def test_the_secure_backends_pass(name):
    report = audit_backend(quick(name))
    report.assert_passed()
    skipped = [finding.check for finding in report.findings if finding.status != "passed"]
    assert skipped == (["enumeration"] if name in ("paillier", "ckks") else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "control", "coalition"),
    [
        ("planted", "plaintext", None),
        ("planted", controls.Chatty(), None),
        ("enumeration", controls.DegreeTooLow(), None),
        ("distinguisher", controls.ShortMasks(), None),
        ("distinguisher", controls.UnmaskedLimbs(), None),
        ("coalition", controls.DegreeTooLow(), None),
        ("coalition", "shamir", ["site 1", "site 2", "site 3"]),
        ("coalition", "ckks", ["coordinator", "key holder"]),
        ("coalition", quick("paillier"), ["coordinator", "key holder"]),
        ("freshness", controls.FixedSeed(), None),
        ("freshness", controls.GlobalGenerator(), None),
        ("release", controls.UncarriedLimbs(), None),
        ("release", controls.Unrounded(), None),
        ("keys", controls.ContextWithSecret(), None),
        ("sizes", controls.VariableLength(), None),
    ],
    ids=str,
)
def test_each_control_trips_its_check(check, control, coalition, monkeypatch):
    if check != "distinguisher":
        monkeypatch.setattr("securefed.audit.distinguisher.RUNS", 21)  # the slowest check is not under test
    assert sf.secure_sum([1, 2, -7.5], control).value == -4.5
    report = audit_backend(control, coalitions=coalition and [coalition])
    assert report[check].status == "failed"
    with pytest.raises(AssertionError, match=f"failed  {check}"):
        report.assert_passed()


def test_a_coalition_must_be_made_of_parties():
    with pytest.raises(sf.InputError, match="list of names from 'coordinator', 'site 1'"):
        audit_backend("shamir", coalitions=[["key holder"]])
