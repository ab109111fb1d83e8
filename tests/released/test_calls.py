"""What no signature shows: the keywords behind `**options`, the codes of errors, and what others may plug in."""

import os
from dataclasses import dataclass
from functools import partial

import pandas as pd
import pytest

import securefed as sf
from securefed import audit, conformance, deploy
from securefed.backends import Backend, Integers, Upload
from tests.released.scenarios import COLUMNS, SITES, made_up_tables
from tests.released.support import run_command

TABLES = {site: table.dropna() for site, table in made_up_tables().items()}
ROWS = sum(map(len, TABLES.values()))
KEYS = {name: sf.PrivateKeys.generate(name) for name in [*SITES, "hub"]}
PARTIES = [KEYS[site].public for site in SITES], KEYS["hub"].public

both_methods = pytest.mark.parametrize(
    "analyse", [sf.fed_ishc, partial(sf.fed_ece, treatment="dose", outcome="bp")], ids=["fed_ishc", "fed_ece"]
)
# Rows that are dropped are warned of.
dropping_rows = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def untidy_workbook(path, table):
    """Return keywords that are each needed to read the workbook, and the number of rows that they leave."""
    table = table.rename(columns={"bp": "pressure"}).reset_index(drop=True)
    table["age"] = [f"{age + 1:.3f}".replace(".", ",") for age in table["age"]]
    table.loc[40:, "dose"] = -999
    with pd.ExcelWriter(path) as workbook:
        table[:20].to_excel(workbook, sheet_name="pilot", index=False)
        table.to_excel(workbook, sheet_name="main", index=False)
    return {"rename": {"pressure": "bp"}, "missing": [-999], "decimal": ",", "sheet": "main", "max_dropped": 0.9}, 40


@both_methods
@dropping_rows
def test_the_keywords_for_reading(analyse, tmp_path):
    for site, table in TABLES.items():
        keywords, rows = untidy_workbook(tmp_path / f"{site}.xlsx", table)
    result = analyse([tmp_path / f"{site}.xlsx" for site in SITES], **keywords)
    assert (result.variables, result.rows) == (COLUMNS, 3 * rows)


@dropping_rows
def test_the_keywords_for_reading_at_a_site(tmp_path):
    keywords, rows = untidy_workbook(path := tmp_path / "table.xlsx", TABLES["north"])
    study, sites = deploy.causal_study(*PARTIES, columns=COLUMNS), []
    assert f" {rows} " in deploy.check(study, KEYS["north"], path, exclude=[], **keywords)[-1]
    for site in SITES:
        (ledger := deploy.Ledger(tmp_path / f"{site}.ledger")).approve(study, KEYS[site])
        sites.append(deploy.participant(study, KEYS[site], ledger, path, exclude=[], **keywords))
    assert sf.fed_ishc(sf.Connection(sf.Coordinator(study, KEYS["hub"]), sf.MemoryTransport(sites))).rows == 3 * rows


@both_methods
@pytest.mark.filterwarnings("ignore:the model does not fit")  # without age, dose and bp have a hidden cause
@pytest.mark.filterwarnings("ignore:.*or with a hidden common cause")
def test_the_keywords_for_choosing_columns_and_sites(analyse):
    assert analyse(TABLES, columns=["dose", "bp"]).variables == ["dose", "bp"]
    assert analyse(TABLES, exclude=["age"]).variables == ["dose", "bp"]
    stacked = pd.concat([table.assign(ward=site) for site, table in TABLES.items()], ignore_index=True)
    assert sorted(analyse(stacked, split_by="ward").disclosure.contributors) == sorted(SITES)


@both_methods
@pytest.mark.parametrize(
    ("keyword", "met", "unmet"),
    [
        ("min_rows", 100, 1000),
        ("min_differing", 100, 1000),
        ("max_release_ratio", 0.1, 0.001),
        ("min_contributors", 2, 4),
    ],
)
def test_the_keywords_for_rules(analyse, keyword, met, unmet):
    assert analyse(TABLES, **{keyword: met}).rows == ROWS
    with pytest.raises(sf.SecureFedError):
        analyse(TABLES, **{keyword: unmet})


def test_the_keywords_for_shamir():
    options = {"threshold": 2, "packing": 2}
    assert sf.SecureAggregator(SITES, **options).study.backend == sf.load_backend("shamir", **options)
    for call in (
        partial(sf.secure_sum, [1, 2, 3]),
        partial(sf.fed_ishc, TABLES),
        partial(sf.fed_ece, TABLES, "dose", "bp"),
    ):
        call(**options)
        # Only the backend knows that three sites cannot meet these, so each keyword has reached it.
        for keyword in options:
            with pytest.raises(sf.StudyError, match=keyword):
                call(**options | {keyword: 4})


def test_the_keywords_for_secagg():
    options = {"collusion": 0.1, "dropout": 0.1}
    assert sf.SecureAggregator(SITES, "secagg", **options).study.backend == sf.load_backend("secagg", **options)


def test_the_keywords_of_the_methods():
    knowledge = sf.Knowledge(tiers=[["age"], ["dose", "bp"]], forbidden=[("bp", "dose")], required=[("dose", "bp")])
    shared = {"knowledge": knowledge, "check_fit": False}
    assert sf.fed_ishc(TABLES, given=["age"], outliers="keep", replicates=12, **shared).causal_order == COLUMNS
    for keywords in (
        {"estimator": "local", "center": "pooled", "restarts": 2, "resamples": 20, "confidence": 0.9, **shared},
        {"method": "vote", "alpha": 0.05, "beta": 0.4, "site_weights": "rows", "max_depth": 1},
        {"graph": [("age", "dose"), ("age", "bp"), ("dose", "bp"), ("diet", "bp")], "unobserved": ["diet"]},
        {"adjustment_set": ["age"], "model": "linear", "errors": "classical", "time": None, "by": None},
        {"adjustment_set": ["age"], "one_sum": False, "pairwise": False},
    ):
        assert sf.fed_ece(TABLES, "dose", "bp", **keywords).rows == ROWS


def test_the_keyword_for_paillier(leakage_audit):
    assert sf.SecureAggregator(SITES, "paillier", key_bits=2048).study.backend.key_bits == 2048
    # To run each of these takes seconds. Only the backend can name its least size, so the keyword has reached it.
    for call in (
        partial(sf.secure_sum, [1, 2, 3]),
        partial(sf.fed_ishc, TABLES),
        partial(sf.fed_ece, TABLES, "dose", "bp"),
        audit.audit_backend,
        conformance.check_backend,
        leakage_audit.backend,
    ):
        with pytest.raises(sf.StudyError, match="2048"):
            call("paillier", key_bits=1024)


def test_the_fixture_passes_on_the_keywords_of_the_audit(leakage_audit):
    with pytest.raises(sf.StudyError, match=r"at least 3|from 3"):
        leakage_audit.backend("shamir", sites=2)


def test_the_keywords_of_a_sum():
    options = {"bound": 4, "resolution": 0.5, "min_contributors": 2, "min_sites": 2, "record": True}
    assert sf.secure_sum([1.2, 2.0], **options).value == 3.0
    with pytest.raises(sf.RefusalError):
        sf.secure_sum([1.2, 5.0], **options)


def test_the_keywords_of_a_causal_study():
    settings = {"min_contributors": 2, "min_sites": 3, "max_message_bytes": 5000, "rules": sf.Rules(min_rows=20)}
    study = deploy.causal_study(*PARTIES, columns=COLUMNS, backend="masking", **settings)
    assert {name: getattr(study, name) for name in settings} == settings
    assert study.backend.name == "masking"


def test_the_study_command_and_the_library_have_one_default_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, keys in KEYS.items():
        keys.public.save(f"{name}.pub")
    sites = [f"{site}.pub" for site in SITES]
    assert run_command("study", *sites, "--coordinator", "hub.pub", "--columns", ",".join(COLUMNS))[0] == 0
    assert sf.Study.load("study.json").hash == deploy.causal_study(*PARTIES, columns=COLUMNS).hash


def test_bad_input_exits_with_2(tmp_path):
    assert run_command("show", tmp_path / "absent.json")[0] == 2


def connection(offline=(), **settings):
    study = sf.Study(*PARTIES, **settings)
    sites = [sf.Site(study, KEYS[site], {"broken": lambda params: 1 / 0}) for site in SITES]
    for site in sites:
        site.offer([1.0] * 100)
    transport = sf.MemoryTransport(sites)
    transport.offline = set(offline)
    return sf.Connection(sf.Coordinator(study, KEYS["hub"]), transport)


def deliver(change=lambda message: message, to="north", **settings):
    request = sf.Coordinator(sf.Study(*PARTIES), KEYS["hub"]).ask(0.0)["north"]
    sf.Site(sf.Study(*PARTIES, **settings), KEYS[to]).receive(change(request))


def decline(folder):
    study = sf.Study(*PARTIES)
    (ledger := deploy.Ledger(folder / "north.ledger")).approve(study, KEYS["north"])
    site = deploy.Participant(study, KEYS["north"], ledger, lambda: deploy.Data(values=1.0), lambda description: False)
    sf.Connection(sf.Coordinator(study, KEYS["hub"]), sf.MemoryTransport([site])).sum(0.0)


def use_the_ledger_of_another(folder):
    study, ledger = sf.Study(*PARTIES), deploy.Ledger(folder / "north.ledger")
    ledger.approve(study, KEYS["north"])
    ledger.approve(study, KEYS["south"])


# The codes with which a ledger refuses are in test_stored.py.
CODES = [
    (sf.RefusalError, "not-finite", lambda _: sf.secure_sum([1, 2, float("nan")])),
    (sf.InputError, "not-real", lambda _: sf.secure_sum([1, 2, 3j])),
    (sf.RefusalError, "past-bound", lambda _: sf.secure_sum([1, 2, 30], bound=10)),
    (sf.InputError, "layout", lambda _: sf.secure_sum([[1], [2], [3, 4]])),
    (sf.RefusalError, "weight", lambda _: sf.secure_sum([1, 2, 3], weights=[1, 1, -1])),
    (sf.InputError, "too-few-rows", lambda _: sf.fed_ishc(TABLES, min_rows=1000)),
    (sf.InputError, "too-few-holders", lambda _: sf.fed_ishc(TABLES | {"east": TABLES["east"][["age", "bp"]]})),
    (sf.StudyError, "not-allowed", lambda _: connection().sum(0.0, "other")),
    (sf.RefusalError, "failed", lambda _: connection(statistics={"broken": sf.Encoding()}).sum(0.0, "broken")),
    (sf.RefusalError, "oversized", lambda _: connection(max_message_bytes=1024).sum([0.0] * 100)),
    (sf.CohortError, "cohort", lambda _: connection(offline=["east"]).sum([0.0] * 100)),
    (sf.ProtocolError, "protocol", lambda _: connection().coordinator.advance()),
    (sf.MessageError, "malformed", lambda _: deliver(lambda message: bytes(len(message)))),
    (sf.MessageError, "truncated", lambda _: deliver(lambda message: message[:-1])),
    (sf.MessageError, "altered", lambda _: deliver(lambda message: message[:-1] + bytes([message[-1] ^ 1]))),
    (sf.MessageError, "misaddressed", lambda _: deliver(to="south")),
    (sf.MessageError, "wrong-study", lambda _: deliver(max_sums=1)),
    (sf.RefusalError, "declined", decline),
    (sf.StudyError, "wrong-key", use_the_ledger_of_another),
    (sf.InputError, "io", lambda folder: KEYS["hub"].save(folder / "absent" / "hub.key")),
]


@pytest.mark.parametrize(("kind", "code", "provoke"), CODES, ids=[code for _, code, _ in CODES])
def test_an_error_keeps_its_class_and_code(kind, code, provoke, tmp_path):
    with pytest.raises(kind) as raised:
        provoke(tmp_path)
    assert raised.value.code == code


@dataclass(frozen=True)
class TwoServers(Backend):
    """Written for the release. It breaks if its methods are called with more, even by keywords that are optional."""

    name = "two-servers"
    holders = "key holder"

    def exposure(self, sites):
        return "the coordinator and the key holder together"

    def upload(self, job, site, values):
        mask = Integers.from_bytes(os.urandom(len(values.to_bytes())), job.length, job.bits)
        return Upload(note=(values - mask).to_bytes(), shares={job.key_holder: mask.to_bytes()})

    def reply(self, job, holder, summed, shares, secret):
        return Integers.total(shares.values(), job.length, job.bits).to_bytes()

    def finish(self, job, summed, notes, replies):
        return Integers.total([*notes.values(), *replies.values()], job.length, job.bits)


def test_a_backend_that_another_package_installs(tmp_path, monkeypatch):
    (package := tmp_path / "two_servers-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: two-servers\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[securefed.backends]\ntwo-servers = {__name__}:TwoServers\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert sf.secure_sum([1.5, 2, -7], "two-servers").value == -3.5


def test_a_transport_with_only_exchange():
    parties = connection().transport.parties

    class Direct:
        def exchange(self, requests):
            return [parties[name].receive(message) for name, message in requests.items()]

    total = sf.Connection(sf.Coordinator(sf.Study(*PARTIES), KEYS["hub"]), Direct()).sum([0.0] * 100)
    assert list(total.value) == [3.0] * 100
