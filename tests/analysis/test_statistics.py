"""A user's own statistic, from its entry point to a result."""

import json
import re
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest

import securefed as sf
from securefed import deploy
from securefed.audit import record
from securefed.cli import main
from securefed.errors import explain
from tests.support import EXACT, Deployment, findings, from_edges

EDGES = [-0.5, 0, 2.5]


@pytest.fixture
def tables():
    return from_edges("xy yz", 200, noise="exponential")


def counts(tables, column="y"):
    return np.histogram(pd.concat(tables)[column].dropna(), [-np.inf, *EDGES, np.inf])[0].tolist()


def test_it_is_described_answered_and_charged_like_any_other(tmp_path, histogram, tables):
    federation = Deployment(tmp_path, tables=tables, statistics=["histogram"], methods=[], rules=EXACT)
    described = deploy.check(federation.study, federation.keys["a"], federation.tables["a"])
    assert any(line.startswith("  histogram: how many rows lie between") for line in described)

    result = federation.run(lambda connection: sf.ask(connection, histogram("y", EDGES)))
    assert result.to_frame()["rows"].tolist() == counts(tables)
    assert findings(result) == findings(sf.ask(federation.tables, histogram("y", EDGES)))
    uploads = [entry for entry in federation.ledger("a").read().entries if entry.event == "uploaded"]
    assert [(entry.statistic, entry.columns, entry.sums) for entry in uploads] == [
        ("flow", ("y",), 0),
        ("counts", ("y",), 0),
        ("histogram", ("y",), 1),
    ]


def test_a_flower_node_answers_it(tmp_path, histogram, tables, monkeypatch):
    pytest.importorskip("flwr")
    from benchmarks.flower_grid import Grid
    from securefed.flower import FlowerTransport, node

    federation = Deployment(tmp_path, tables=tables, statistics=["histogram"], rules=EXACT)

    def locked_node(message, context):
        name = context.node_config["name"]
        files = {"study": "json", "key": "key", "ledger": "ledger", "table": "csv"}
        settings = {what: str(federation.file(name, ending)) for what, ending in files.items()}
        monkeypatch.setenv("SECUREFED_NODE", json.dumps(settings | {"name": name, "reading": {}}))
        return node.client(message, context)

    transport = FlowerTransport(Grid(locked_node, [{"name": name} for name in "abc"]), federation.study, 5)
    connection = deploy.ResumableConnection(
        federation.study, federation.keys["hub"], transport, federation.ledger("hub")
    )
    assert sf.ask(connection, histogram("y", EDGES)).to_frame()["rows"].tolist() == counts(tables)
    assert federation.ledger("c").read().budget.spent == 1


def test_blurred_it_is_near_the_counts_and_not_equal(histogram, tables):
    edges = list(range(1, 12))
    blurred = sf.ask(tables, histogram("y", edges), blur=True).to_frame()["rows"]
    exact, _ = np.histogram(np.concatenate([table["y"].dropna() for table in tables]), [-np.inf, *edges, np.inf])
    assert 0 < (blurred - exact).abs().max() < 8


def test_the_command_line_reads_its_parameters_and_saves_its_table(tmp_path, histogram, tables, capsys):
    files = [str(path) for path in Deployment(tmp_path, tables=tables).tables.values()]
    outputs = [part for ending in ("json", "csv", "html") for part in ("--out", str(tmp_path / f"out.{ending}"))]
    with pytest.raises(SystemExit, match="0"):
        main(["ask", "histogram", *files, "--param", "column=y", "--param", "edges=-0.5,0,2.5", *outputs])
    assert "[0, 2.5)" in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "out.csv")["rows"].tolist() == counts(tables)
    assert sf.load_result(tmp_path / "out.json").to_dict() == json.loads((tmp_path / "out.json").read_text())
    assert "[2.5, inf)" in (tmp_path / "out.html").read_text("utf-8")


def test_the_audit_tests_the_sensitivity_that_it_states(histogram, tables):
    class Understated(histogram):
        def compute(self, rows):
            return 3 * super().compute(rows)

    for kind, status in ((histogram, "passed"), (Understated, "failed")):
        with record() as recording:
            sf.ask(tables, kind("y", EDGES))
        assert recording.audit()["sensitivity"].status == status


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
@pytest.mark.parametrize("params", [{"edges": list(range(99))}, {"edges": "os.system"}, {"edges": [1], "code": "1"}])
def test_a_site_checks_the_parameters_itself(tmp_path, histogram, params):
    federation = Deployment(tmp_path, statistics=["histogram"])
    with pytest.raises(sf.RefusalError, match="does not allow that statistic, or those parameters"):
        federation.run(lambda connection: connection.sum(np.zeros(2), "histogram", {"column": "y", **params}))


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_a_name_in_a_study_or_a_message_imports_nothing(tmp_path):
    federation, name = Deployment(tmp_path), "this:s"
    federation.agree("abc", values=True, statistics={name: sf.Encoding()}, columns=dict.fromkeys("abc", tuple("xyz")))
    with pytest.raises(sf.StudyError, match=r"unknown statistic 'this:s'.*install that here"):
        deploy.check(federation.study, federation.keys["a"], federation.tables["a"])
    with pytest.raises(sf.RefusalError, match="lacks that statistic"):
        federation.run(lambda connection: connection.sum(0, name))
    assert "this" not in sys.modules


def test_a_site_with_another_version_says_so(tmp_path, histogram, monkeypatch):
    federation = Deployment(tmp_path, statistics=["histogram"])
    monkeypatch.setattr(histogram, "version", 2)
    with pytest.raises(sf.StudyError, match=r"has version 1 of the statistic 'histogram', but .* version 2"):
        deploy.check(federation.study, federation.keys["a"], federation.tables["a"])


@pytest.mark.parametrize(
    ("name", "target", "complaint"),
    [
        ("histogram", "json:loads", "both claim"),
        ("broken", "no_such_module:Thing", "could not be loaded"),
        ("function", "json:loads", "must be a subclass"),
        ("alias", "securefed_histogram:Histogram", "give both the same name"),
    ],
)
def test_a_faulty_entry_point_is_named(tmp_path, histogram, install, name, target, complaint):
    install(name, target)
    with pytest.raises(sf.StudyError, match=complaint):
        Deployment(tmp_path, statistics=[name])


def test_no_package_stands_in_for_a_built_in_statistic(tmp_path, install):
    install("cumulants", "no_such_module:Thing")
    assert Deployment(tmp_path).run().rows == 600


def test_an_analysis_of_several_sums(tables):
    class Powers(sf.Statistic):
        name = "powers"
        power: int
        about: float = 0

        @classmethod
        def describe(cls, coverage):
            return "a sum of powers"

        def shape(self, coverage):
            return 0

        def compute(self, rows):
            return ((rows["z"] - self.about) ** self.power).sum()

    with sf.open_session(tables, [Powers]) as session:
        mean = session.sum(Powers(1)).value / 600
        variance = session.sum(Powers(2, mean)).value / 599
        result = session.result("moments", sf.TableSection(["mean", "variance"], [[mean, variance]]))
    assert result.to_frame().iloc[0].tolist() == pytest.approx(pd.concat(tables)["z"].agg(["mean", "var"]).tolist())
    assert len(result.disclosure.released) == 3
    with pytest.raises(sf.InputError, match="has no graph"):
        result.to_networkx()


class Totals(sf.Statistic):
    name = "totals"

    @classmethod
    def describe(cls, coverage):
        return "each column's total"

    def shape(self, coverage):
        return np.zeros(len(coverage.variables))

    def compute(self, rows):
        return rows.mean * len(rows)


def test_columns_stand_in_the_order_that_was_asked_for(tmp_path, install, tables):
    install("totals", f"{__name__}:Totals")
    federation, expected = (
        Deployment(tmp_path, tables=tables, statistics=["totals"], rules=EXACT),
        pd.concat(tables).sum(),
    )
    ask = partial(sf.ask, statistic=Totals(), columns=["Z", "x"])
    for result in (ask(tables), federation.run(ask)):
        assert result.to_frame()["total"].tolist() == pytest.approx([expected["z"], expected["x"]])


def test_slips_in_a_statistic_are_named(tables):
    class InPlace(Totals):
        def compute(self, rows):
            rows.mean[:] *= len(rows)

    class Shadowing(Totals):
        columns: list[str]

    with pytest.raises(sf.RefusalError) as refusal:
        sf.ask(tables, InPlace())
    assert re.search(r"read-only.* in .*test_statistics.py, line", explain(refusal.value.__cause__))
    with pytest.raises(sf.StudyError, match="has a parameter 'columns', which is a member"):
        sf.ask(tables, Shadowing(["x"]))
    with sf.open_session(tables, [Totals]) as session:
        session.sum(Totals())
    with pytest.raises(sf.InputError, match="session has ended"):
        session.sum(Totals())
