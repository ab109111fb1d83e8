import io
import json
import stat
from pathlib import Path

import pytest

import securefed as sf
from tests.support import Deployment

SITES = ["north", "south", "east"]


def test_from_keys_to_a_result_one_step_at_a_time(run, monkeypatch):
    run("demo", "--write", ".")
    for name in [*SITES, "hub"]:
        run("keygen", name)
    run("keygen", "vault", "--key-holder", "ckks")
    assert stat.S_IMODE(Path("north.key").stat().st_mode) == 0o600
    assert "never overwritten" in run("keygen", "north", status=2).err

    roster = *(f"{site}.pub" for site in SITES), "--coordinator", "hub.pub", "--key-holder", "vault.pub"
    run("study", *roster, "--backend", "ckks", "--columns", "AGE,dose,bp")
    checked = run("check", "study.json", "--key", "north.key", "--data", "north.csv").out
    assert all(
        part in checked
        for part in ("900 complete rows", "covariance (6 numbers)", "at most 400", "key holder together")
    )
    assert (
        "unknown column 'AGE'"
        in run(
            "check", "study.json", "--key", "north.key", "--data", "north.csv", "--rename", "age=years", status=2
        ).err
    )

    Path("box").mkdir()
    assert "no study is approved" in run("serve", "study.json", "--key", "vault.key", "--folder", "box", status=2).err
    for name in [*SITES, "hub", "vault"]:
        run("approve", "study.json", "--key", f"{name}.key")
    discover = "discover", "--study", "study.json", "--key", "hub.key", "--folder", "box", "--once", "--json"
    for _ in range(6):
        assert "waiting: no answer yet from 'north', 'south', 'east'" in run(*discover, status=3).err
        for site in SITES:
            monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
            assert (
                "Send "
                in run(
                    "serve",
                    "study.json",
                    "--key",
                    f"{site}.key",
                    "--data",
                    f"{site}.csv",
                    "--folder",
                    "box",
                    "--once",
                    "--confirm",
                ).err
            )
        assert "'vault'" in run(*discover, status=3).err
        run("serve", "study.json", "--key", "vault.key", "--folder", "box", "--once")
    assert json.loads(run(*discover).out)["causal_order"] == ["AGE", "dose", "bp"]
    assert run("ledger", "north.ledger").out.count("uploaded") == 6
    assert "not a ledger" in run("ledger", "north.key", status=2).err
    assert "is the coordinator" in run("serve", "study.json", "--key", "hub.key", "--folder", "box", status=2).err


def test_a_study_of_values_may_lower_min_sites(run):
    for name in "abcdh":
        run("keygen", name)
    roster = "study", *(f"{site}.pub" for site in "abcd"), "--coordinator", "h.pub", "--min-sites", "3"
    assert "needs every site" in run(*roster, "--columns", "x,y", status=2).err
    run(*roster, "--values")
    assert json.loads(Path("study.json").read_text())["min_sites"] == 3


def test_a_flower_node_checks_its_table_before_it_starts(run, tmp_path):
    pytest.importorskip("flwr")
    study, _, key, *_ = Deployment(tmp_path).arguments("a")
    assert "missing.csv" in run("flower", "node", study, "--key", key, "--data", "missing.csv", status=2).err
    assert "missing.csv" in run("flower", "local", study, f"{key}=missing.csv", status=2).err


def test_a_study_of_models_and_the_hint_against_shamir(run):
    names = [*"abcde", "hub"]
    for name in names:
        run("keygen", name)
    roster = *(f"{name}.pub" for name in names[:-1]), "--coordinator", "hub.pub"
    assert "8 bytes a parameter" in run("study", *roster, "--models", "--min-sites", "4").out
    study = sf.Study.load("study.json")
    assert (study.backend.name, study.models, study.job(study.encoding("values"), 1).bits) == ("secagg", True, 64)
    assert "the secagg backend is not" in run("study", *roster, "--values", "--out", "values.json").out
