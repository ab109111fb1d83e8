"""The names, arguments and flags that the manual of release 0.2 (commit 86c14f2) shows are still there.

Anything that the manual did not show may change. What CHANGELOG.md tells users to delete is left out: `messages=` of a
study, and `close_rows=`. A signature cannot show the keywords behind `**options`, so test_calls.py passes those.
"""

import inspect
import pkgutil
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import typer.main

import securefed as sf
from securefed import audit, backends, deploy
from securefed.cli import app, main
from tests.released.scenarios import SITES, made_up_tables

PROJECT = Path(__file__).parents[2]

NAMES = {
    "securefed": """
        secure_sum SecureAggregator Total available_backends load_backend Encoding
        fed_ishc fed_ece fed_describe Knowledge Discovery Effects Baseline Result load_result save_report
        Privacy forecast_noise Statistic ask open_session Rows Coverage TableSection Schema Column draft_schema
        PrivateKeys PublicKeys Study Rules Site KeyHolder Coordinator Connection Transport MemoryTransport
        SecureFedError InputError StudyError RefusalError CohortError WaitingError MessageError ProtocolError
        SecureFedWarning __version__
    """,
    "securefed.deploy": """
        causal_study check Ledger participant Participant Data serve_folder FolderTransport ResumableConnection
    """,
    "securefed.flower": "SecureStrategy SecureFedAvg secure_mod FlowerTransport",
    "securefed.audit": "audit_backend audit_privacy record Recording Report Finding",
    "securefed.backends": "Backend Job Upload Integers available_backends load_backend",
    "securefed.conformance": "check_backend CHECKS",
}

# Arguments before the * can be given by position, and _ stands for one that the manual does not name.
# A default is listed only where the manual states it.
CALLS = [
    "secure_sum(inputs, backend, weights=None)",
    "SecureAggregator(sites, backend)",
    "SecureAggregator.for_models(sites, backend='secagg')",
    "SecureAggregator.sum(inputs, weights=None, *, dropouts=())",
    "SecureAggregator.new_run()",
    "Total.mean_like(template)",
    "load_backend(_)",
    "Encoding(bound, resolution)",
    "fed_ishc(sites, backend, method, *, knowledge, given, outliers, check_fit=True, replicates)",
    """fed_ece(sites, treatment, outcome, backend, method='score', estimator='optimal', *, graph=None, center='site',
        alpha=0.01, adjustment_set, model, errors, time, by, one_sum, pairwise, unobserved, knowledge, check_fit,
        resamples, confidence, beta, site_weights, max_depth, restarts)""",
    "fed_describe(sites, by=None, backend)",
    "Knowledge(*, tiers, forbidden, required)",
    "Result.save(path)",
    "load_result(path)",
    "save_report(results, path)",
    "Privacy(epsilon, delta, *, bounds, sensitivity, colluders, shares, release)",
    "forecast_noise(privacy, sites, rows=None)",
    "ask(sites, statistic, backend)",
    "open_session(sites, statistics, backend)",
    "TableSection(headings, rows, note='')",
    "Column(kind, levels, unit, bounds)",
    "Schema.load(path)",
    "draft_schema(sites)",
    "PrivateKeys.generate(name, backend=None)",
    "Study(sites, coordinator, key_holder=None, *, statistics, rules, schema, privacy, models, max_sums, min_sites)",
    "Rules(*, min_rows, min_differing, max_release_ratio, max_row_share, small_sites)",
    *(
        f"{kind}.{call}"
        for kind in ("PrivateKeys", "PublicKeys", "Study")
        for call in ("to_json()", "from_json(text)", "save(path)", "load(path)")
    ),
    "Site(study, keys, statistics=None, *, state=None)",
    "Site.offer(values, weight=None, *, params=None)",
    "KeyHolder(study, keys, *, state=None)",
    "Coordinator(study, keys, *, state=None, part_bytes)",
    "Coordinator.ask(like, *, sites=None, excuse=False, constants=False)",
    "Connection(coordinator, transport)",
    "Connection.sum(like, statistic='values', params=None, weighted=False)",
    "MemoryTransport(parties, record=False)",
    "MemoryTransport.exchange(requests)",
    "deploy.FolderTransport(_, _, *, timeout, grace)",
    "deploy.ResumableConnection(_, _, _, _, *, part_bytes)",
    "deploy.serve_folder(_, _, *, timeout)",
    "audit.audit_backend(_, *, coalitions)",
    "audit.audit_privacy(privacy, sites)",
    "backends.Upload(*, note, shares)",
    "flower.FlowerTransport(grid, study, *, grace)",
    """flower.SecureStrategy(strategy, study, keys, *, train_metrics, evaluate_metrics, weighted_by_key, timeout=3600,
        grace, retries=2)""",
    "flower.SecureFedAvg(study, keys, *, train_metrics)",
]

RESULT = "variables method rows dropped warnings notes disclosure sections to_networkx to_frame to_dict save"
ATTRIBUTES = {
    "aggregator": "study transcript",
    "total": "value mean exact weight contributors error_bound mean_error_bound noise_std disclosure",
    "discovery": f"""{RESULT} causal_order adjacency_matrix std_errors mixing_matrix edges total_effects fit directions
        errors trimmed unplaced""",
    "fit": "passed pairs tested reason",
    "effects": f"""{RESULT} effects conclusions directed undirected estimator confidence model errors heterogeneity
        interaction balance overlap edge_shares fit""",
    "conclusion": "text",
    "baseline": f"{RESULT} by arms",
    "disclosure": "budget privacy",
    "privacy spent": "epsilon delta colluders budget",
    "privacy budget": "spent left limit delta",
    "session": "sum variables rows warnings notes result",
    "rows": "columns mean scatter coverage __len__ __getitem__",
    "coverage": "variables schema study",
    "schema": "to_json",
    "keys": "public",
    "public keys": "fingerprint",
    "study": "hash fingerprint",
    "site": "offer withdraw receive save last_error",
    "coordinator": "ask receive advance requests waiting_for has_enough excused total new_run save",
    "connection": "sum conclude analysis budget privacy_budget",
    "transport": "transcript offline dropouts",
    "ledger": "approve read",
    "ledger contents": "privacy_budget",
    "error": "code options",
    "refusal": "site",
    "error option": "name value",
    "recording": "audit",
    "report": "assert_passed __getitem__",
    "finding": "detail",
    "job": "length bits key_holder",
    "backend": "name holders exposure upload add reply finish condense",
    "integers": "from_bytes to_bytes total __sub__",
}

READING = "--columns --exclude --rename --categorical --missing --decimal --encoding --sheet --split-by --schema"
DEPLOYED = "--study --key --folder --flower --timeout --once --restart"
ANALYSIS = f"{READING} {DEPLOYED} --json --out --report"
FLAGS = {
    "demo": "--write",
    "discover": f"""{ANALYSIS} --max-dropped --epsilon --release --tier --forbid --require --given --outliers
        --no-check-fit""",
    "effect": f"""{ANALYSIS} --max-dropped --epsilon --release --treatment --outcome --graph --adjustment-set --model
        --time""",
    "describe": f"{ANALYSIS} --epsilon --release --by",
    "ask": f"{ANALYSIS} --max-dropped --param",
    "forecast": "--study --rows --epsilon",
    "schema": "",
    "show": "--out",
    "report": "--out",
    "audit": "--backend --method --json --statistic --param --epsilon --delta",
    "keygen": "--key-holder",
    "study": """--coordinator --key-holder --backend --columns --methods --max-sums --holds --schema --statistics
        --categorical --epsilon --delta --bounds --models --min-sites""",
    "check": "--key --data",
    "approve": "--key --new-cohort --new-budget",
    "serve": "--key --data --folder --timeout --once --confirm",
    "ledger": "",
    "flower node": "--key --data",
    "flower local": "",
}


@pytest.mark.parametrize("module", NAMES)
def test_the_names(module):
    if module == "securefed.flower":
        pytest.importorskip("flwr")
    imported = import_module(module)
    assert [name for name in NAMES[module].split() if not hasattr(imported, name)] == []


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.partition("(")[0])
def test_the_arguments(call):
    name, _, listed = call.removesuffix(")").partition("(")
    if name.startswith("flower."):
        pytest.importorskip("flwr")
    parameters = dict(inspect.signature(pkgutil.resolve_name(f"securefed.{name}")).parameters)
    parameters.pop("self", None)
    positional = [name for name, found in parameters.items() if found.kind <= found.POSITIONAL_OR_KEYWORD]
    takes_any_keyword = any(found.kind == found.VAR_KEYWORD for found in parameters.values())

    by_position, _, by_keyword = listed.partition("*")
    documented = [argument.strip().partition("=") for argument in by_position.split(",") if argument.strip()]
    assert len(positional) >= len(documented)
    for found, (argument, _, _) in zip(positional, documented, strict=False):
        assert argument in (found, "_")
    documented += [argument.strip().partition("=") for argument in by_keyword.split(",") if argument.strip()]
    for argument, _, default in documented:
        assert argument in (*parameters, "_") or takes_any_keyword, argument
        if default and argument in parameters:
            assert repr(parameters[argument].default) == default, argument


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """One object of each kind in ATTRIBUTES, made as the manual makes it."""
    tables = {site: table.dropna() for site, table in made_up_tables().items()}
    keys = {name: sf.PrivateKeys.generate(name) for name in [*SITES, "hub"]}
    study = sf.Study([keys[site].public for site in SITES], keys["hub"].public)
    coordinator, transport = sf.Coordinator(study, keys["hub"]), sf.MemoryTransport([])
    ledger = deploy.Ledger(tmp_path_factory.mktemp("documented") / "north.ledger")
    ledger.approve(study, keys["north"])

    aggregator = sf.SecureAggregator(SITES, record=True, privacy=sf.Privacy(1, 1e-6, sensitivity=1))
    private_total = aggregator.sum([1, 2, 3])
    with audit.record() as recording:
        total = sf.secure_sum([1, 2, 3], weights=[1, 2, 3])
    report = recording.audit()
    with pytest.raises(sf.RefusalError) as refusal:
        sf.secure_sum([1, 2, 30], bound=10)
    with pytest.raises(sf.StudyError) as error:
        sf.secure_sum([1, 2, 3], threshold=0)

    seen_rows = []

    class Size(sf.Statistic):
        name = "size"

        @classmethod
        def describe(cls, coverage):
            return "how many rows there are"

        def shape(self, coverage):
            return 0

        def compute(self, rows):
            seen_rows.append(rows)
            return len(rows)

    with sf.open_session(tables, [Size]) as session:
        session.sum(Size())
    discovery, effects = sf.fed_ishc(tables), sf.fed_ece(tables, "dose", "bp", adjustment_set=["age"])
    return {
        "aggregator": aggregator,
        "total": total,
        "discovery": discovery,
        "fit": discovery.fit,
        "effects": effects,
        "conclusion": effects.conclusions[0],
        "baseline": sf.fed_describe(tables),
        "disclosure": effects.disclosure,
        "privacy spent": private_total.disclosure.privacy,
        "privacy budget": private_total.disclosure.privacy.budget,
        "session": session,
        "rows": seen_rows[0],
        "coverage": seen_rows[0].coverage,
        "schema": sf.draft_schema(tables),
        "keys": keys["hub"],
        "public keys": keys["hub"].public,
        "study": study,
        "site": sf.Site(study, keys["north"]),
        "coordinator": coordinator,
        "connection": sf.Connection(coordinator, transport),
        "transport": transport,
        "ledger": ledger,
        "ledger contents": ledger.read(),
        "error": error.value,
        "refusal": refusal.value,
        "error option": error.value.options[0],
        "recording": recording,
        "report": report,
        "finding": report["isolation"],
        "job": backends.Job,
        "backend": sf.load_backend("shamir"),
        "integers": backends.Integers,
    }


def test_the_attributes(objects):
    missing = []
    for kind, names in ATTRIBUTES.items():
        found = objects[kind]
        present = {*dir(found), *getattr(found, "__annotations__", ())}
        missing += [f"{kind}.{name}" for name in names.split() if name not in present]
    assert missing == []


def test_the_columns_of_the_result_tables(objects):
    assert {"from", "to", "weight", "std_error"} <= set(objects["discovery"].edges)
    assert {"effect", "std_error", "ci_low", "ci_high", "p_value", "multiplicity"} <= set(objects["effects"].effects)


def test_the_backends():
    assert {"shamir", "secagg", "masking", "paillier", "plaintext"} <= set(sf.available_backends())


def test_the_errors_share_one_base():
    errors = [getattr(sf, name) for name in NAMES["securefed"].split() if name.endswith("Error")]
    assert all(issubclass(error, sf.SecureFedError) for error in errors)
    assert issubclass(sf.WaitingError, sf.CohortError)


@pytest.mark.parametrize("name", FLAGS)
def test_the_flags(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    flags = {flag for option in command.params for flag in [*option.opts, *option.secondary_opts]}
    assert set(FLAGS[name].split()) - flags == set()


def test_the_fixture(leakage_audit):
    assert all(map(callable, [leakage_audit, leakage_audit.backend, leakage_audit.privacy]))


def test_the_entry_points():
    """Read them from the project, because an editable install keeps those of the day on which it was made."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert pkgutil.resolve_name(project["scripts"]["securefed"]) is main
    assert hasattr(pkgutil.resolve_name(project["entry-points"]["pytest11"]["securefed"]), "leakage_audit")


def test_the_package_runs_as_a_module():
    command = [sys.executable, "-m", "securefed", "--version"]
    output = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=True).stdout
    assert output == f"securefed {sf.__version__}\n"
