import json
from pathlib import Path

import pytest

import securefed as sf
from tests.support import from_edges

SITES = ["a", "b", "c"]
FILES = [f"{site}.csv" for site in SITES]
BOUNDS = "--bounds", "x=-6,6", "--bounds", "y=-8,8"
EFFECT = "--treatment", "x", "--outcome", "y", "--adjustment-set", ""


@pytest.fixture(autouse=True)
def tables(run):
    for name, table in zip(FILES, from_edges("xy", 3000, noise="uniform"), strict=True):
        table.to_csv(name, index=False)


def spending(epsilon):
    return "--epsilon", epsilon, "--delta", 1e-6


@pytest.mark.parametrize("command", [("effect", *EFFECT), ("describe",), ("discover",)], ids=lambda given: given[0])
def test_each_analysis_states_its_guarantee_and_noise(run, command):
    said = run(*command, *FILES, *spending(3), *BOUNDS, "--out", "found.json").out
    assert "ε = 3 and δ = 1e-06 for this result" in said
    assert "of about ±" in run("show", "found.json").out
    assert sf.load_result("found.json").disclosure.privacy.epsilon == pytest.approx(3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--epsilon", 1, *BOUNDS), "needs --delta"),
        (BOUNDS, "needs --epsilon and --delta"),
        ((*spending(1), "--bounds", "x=-6,6"), "--bounds y=LOW,HIGH"),
        ((*spending(1), "--bounds", "x=6,-6"), "least and greatest"),
        ((*spending(0), *BOUNDS), "--epsilon must be a number"),
        ((*spending(1), *BOUNDS, "--backend", "plaintext"), "--backend shamir"),
        ((*spending(1), *BOUNDS, "--colluders", 2), "lower --colluders"),
        ((*spending(1), *BOUNDS, "--model", "logistic"), "--model logistic"),
    ],
)
def test_half_a_request_for_privacy_never_runs_exactly(run, options, cause):
    ran = run("effect", *FILES, *EFFECT, *options, status=2)
    assert (cause in ran.err, ran.out) == (True, "")


def test_the_forecast_for_a_sum_is_its_noise(run):
    total = sf.secure_sum([1, 2, 3, 4, 5], privacy=sf.Privacy(1, 1e-6, sensitivity=2))
    assert f"{total.noise_std:.2g}" in run("forecast", *spending(1), "--sites", 5, "--sensitivity", 2).out


def test_a_study_shows_its_budget_from_the_check_to_the_last_refusal(run):
    def agree(epsilon, *flags, status=0):
        if not (path := Path(f"{epsilon}.json")).exists():
            run("study", *(f"{site}.pub" for site in SITES), *settings, *spending(epsilon), "--out", path)
        return [run("approve", path, "--key", f"{name}.key", *flags, status=status) for name in parties]

    def describe(*options, status=0):
        command = "describe", "--study", "2.json", "--key", "hub.key", "--folder", "box", "--once", *options
        for _ in range(1 if status else 2):
            run(*command, status=3)
            for site in SITES:
                run("serve", "2.json", "--key", f"{site}.key", "--data", f"{site}.csv", "--folder", "box", "--once")
        return run(*command, "--json", status=status)

    parties, settings = [*SITES, "hub"], ("--coordinator", "hub.pub", "--columns", "x,y", *BOUNDS)
    Path("box").mkdir()
    for name in parties:
        run("keygen", name)
    agree(2)
    assert "mean of x" in run("forecast", "--study", "2.json", "--rows", 9000).out
    assert "--delta must be" in run("forecast", "--study", "2.json", "--rows", 9000, "--delta", 0, status=2).err
    assert "ε = 0 of 2 is spent" in run("check", "2.json", "--key", "a.key", "--data", "a.csv").out

    first, again = (json.loads(describe("--epsilon", 1.5).out) for _ in range(2))
    assert first["cells"] == again["cells"]
    assert "ε = 1.5 of 2 is spent" in run("ledger", "a.ledger").out
    assert "privacy budget does not cover" in describe("--epsilon", 1.5, "--release", "May", status=2).err

    assert "--new-budget" in agree(3, status=2)[0].err
    agree(3, "--new-budget")
    assert "ε = 1.5 of 3 is spent" in run("ledger", "a.ledger").out


@pytest.mark.slow
def test_the_audit_tests_the_claim(run):
    ran = run("audit", "--backend", "masking", *spending(1), "--json")
    statuses = {finding["check"]: finding["status"] for finding in json.loads(ran.out)["checks"]}
    assert {statuses[check] for check in ("noise", "clipping", "retries")} == {"passed"}
    assert ran.err == ""


def test_a_closed_pipe_does_not_lose_a_result_that_was_paid_for(run, monkeypatch):
    def closed(result):
        raise SystemExit(1)  # as printing does after `| head`

    monkeypatch.setattr("securefed.cli.results.show_result", closed)
    run("describe", *FILES, *spending(3), *BOUNDS, "--out", "found.json", status=1)
    assert sf.load_result("found.json").variables == ["x", "y"]
