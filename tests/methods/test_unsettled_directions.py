"""Effects from a graph whose directions are not all settled, and graphs that are saved and given back."""

from itertools import combinations, permutations, product

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.methods.ece import unsettled
from securefed.methods.ece.given_graph import read_graph
from securefed.methods.graphs import pdag
from securefed.names import key, tidy
from securefed.results.result import Result
from securefed.results.sections import Edge, GraphSection

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

ENDINGS = [".json", ".csv", ".graphml", ".dot"]


def sample(edges, rows=1500):
    """Gaussian noise, and a weight of 0.8 on each edge. "ab" is a → b, and causes come first."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame({name: generator.normal(size=3 * rows) for name in sorted(set(edges) - {" "})})
    for cause, effect in edges.split():
        table[effect] += 0.8 * table[cause]
    return [table[site::3] for site in range(3)]


def listed(edges, **columns):
    return pd.DataFrame(map(tuple, edges.split()), columns=["from", "to"]).assign(**columns)


def effect(edges, pair, graph, **options):
    return sf.fed_ece(sample(edges), *pair, "plaintext", graph=graph, **options)


def values(result):
    return sorted(set(result.effects["effect"].round(1)))


def orientations(graph, precedes):
    loose = pdag.pairs(np.triu(pdag.undirected(graph)))
    for edges in product(*((edge, edge[::-1]) for edge in loose)):
        dag = pdag.directed(graph)
        for edge in edges:
            dag[edge] = True
        if not pdag.find_cycle(dag | precedes):
            yield dag


@pytest.mark.parametrize("seed", range(40))
def test_the_true_effect_of_every_dag_is_among_the_possibilities(seed):
    generator, size = np.random.default_rng(seed), 6
    first = np.triu(generator.random((size, size)) < 0.45, 1)
    precedes = pdag.transitive(np.triu(generator.random((size, size)) < 0.05, 1))
    graph = first | (first & (generator.random((size, size)) < 0.5)).T
    graph &= ~pdag.transitive(pdag.directed(graph) | precedes).T
    found = unsettled.possibilities(graph, list(permutations(range(size), 2)), precedes, "abcdef")
    for dag in orientations(graph, precedes):
        mixing = np.linalg.inv(np.eye(size) - dag.T * generator.uniform(0.5, 1, (size, size)))
        covariance = mixing @ mixing.T
        for pair in found:
            is_right = []
            for adjustment in pair.multiplicities:
                terms = [pair.treatment, *(adjustment or ())]
                slopes = np.linalg.solve(covariance[np.ix_(terms, terms)], covariance[terms, pair.outcome])
                slope = 0 if adjustment is None else slopes[0]
                is_right.append(abs(slope - mixing[pair.outcome, pair.treatment]) < 1e-9)
            assert any(is_right) if pair.open_edges else all(is_right)


@pytest.fixture(scope="module")
def discovered():
    return sf.fed_ishc(sample("ab bc"), "plaintext", method="tensor")


@pytest.mark.parametrize("form", ["result", "networkx", "frame", *ENDINGS])
def test_weak_edges_identify_nothing_in_any_form(discovered, form, tmp_path):
    assert set(discovered.directions["direction"]) == {"weak"}
    forms = {"result": discovered, "networkx": discovered.to_networkx(), "frame": discovered.directions}
    if form in ENDINGS:
        forms[form] = tmp_path / f"graph{form}"
        discovered.save(forms[form])
    result = effect("ab bc", "bc", forms[form])
    assert values(result) == [0, 0.8]
    assert not result.conclusions[0].identified
    assert "did not settle the direction" in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        *(({"direction": word}, [0, 0.8]) for word in ("open", "Weak", "misfit", "undirected")),
        *(({"direction": word}, [0.8]) for word in ("found", "stated", "unchecked", "directed", None)),
        *(({"directed": flag}, [0, 0.8]) for flag in (False, 0, "no")),
        *(({"directed": flag}, [0.8]) for flag in (True, 1.0, "TRUE")),
    ],
)
def test_a_column_says_whether_an_edge_is_directed(columns, expected, tmp_path):
    edges = listed("ab", **columns)
    edges.to_csv(path := tmp_path / "edges.csv", index=False, sep=";")
    assert values(effect("ab", "ab", edges)) == values(effect("ab", "ab", path)) == expected


@pytest.mark.parametrize("column", ["direction", "directed"])
def test_an_unknown_direction_is_refused(column):
    with pytest.raises(sf.InputError, match=r"row 0: .*'perhaps'"):
        effect("ab", "ab", listed("ab", **{column: "perhaps"}))


@pytest.mark.parametrize("estimator", ["optimal", "local", "global"])
@pytest.mark.parametrize(("edges", "pair", "truth"), [("ac bc", "ac", 0.8), ("ab ac bd cd", "ad", 1.28)])
def test_a_weak_collider_and_a_square_keep_the_true_effect(edges, pair, truth, estimator):
    result = effect(edges, pair, listed(edges, direction="weak"), estimator=estimator)
    assert (result.effects["effect"] - truth).abs().min() < 0.06
    assert not result.conclusions[0].identified


def test_an_open_edge_away_from_the_treatment_can_leave_the_effect_open():
    result = effect("ab bc", "ac", listed("ab bc", direction=["found", "weak"]))
    assert values(result) == [0, 0.6]
    assert result.conclusions[0].undirected_edges == (("b", "c"),)


def test_open_edges_beside_the_paths_change_nothing():
    result = effect("ab bc cd", "bc", listed("ab bc cd", direction=["weak", "found", "weak"]))
    assert result.conclusions[0].identified
    assert values(result) == [0.8]


def test_knowledge_settles_a_direction_either_way():
    for tiers, expected in ((["a", "b"], [0.8]), (["b", "a"], [0])):
        result = effect("ab", "ab", listed("ab", direction="weak"), knowledge=sf.Knowledge(tiers=tiers))
        assert (values(result), result.warnings) == (expected, [])


def test_unobserved_nodes_need_settled_paths():
    graph = listed("ua ub ac bc", direction=["found", "weak", "found", "found"])
    with pytest.raises(sf.InputError, match="on a path between 'a' and 'c' needs a direction"):
        effect("ac bc", "ac", pd.concat([graph, listed("uc")]), unobserved="u")


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_effects_result_passes_its_unsettled_edges_on(ending, tmp_path):
    first = effect("ab ac bd cd", "ad", listed("ab ac bd cd", direction="weak"))
    first.save(path := tmp_path / f"graph{ending}")
    first.save(tmp_path / "report.html")
    for graph in (path, first.to_networkx()):
        pd.testing.assert_frame_equal(effect("ab ac bd cd", "ad", graph).effects, first.effects)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_saved_graph_keeps_the_categories_that_were_held_fixed(ending, tmp_path):
    tables = sample("wa wb ab")
    tables = [
        table.assign(w=pd.cut(table["w"], [-9, -0.5, 0.5, 9], labels=list("xyz")).astype(str)) for table in tables
    ]
    first = sf.fed_ece(tables, "a", "b", "plaintext", knowledge=sf.Knowledge(tiers=list("wab")))
    first.save(path := tmp_path / f"graph{ending}")
    assert list(sf.fed_ece(tables, "a", "b", "plaintext", graph=path).effects["adjustment_set"]) == [("w",)]


ODD_TEXT = st.text(st.one_of(st.sampled_from("\"'\\,;|\t\n\r&<>=+-[]{}#% "), st.characters(codec="utf-8")), min_size=1)
NAMES = st.one_of(ODD_TEXT, st.sampled_from(["from", "to", "NA", "&amp;", "a\\nb", "a\nb", "<!DOCTYPE", "misfit"]))
KINDS = [None, (True, None), (False, None), (False, "open"), (True, "weak"), (True, "misfit"), (True, "found")]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(names=st.lists(NAMES.map(tidy).filter(bool), min_size=2, max_size=5, unique_by=key), data=st.data())
def test_every_exported_graph_is_read_back(discovered, tmp_path_factory, names, data):
    kinds = {pair: data.draw(st.sampled_from(KINDS)) for pair in combinations(names, 2)}
    edges = [Edge(*pair, kind[0], direction=kind[1]) for pair, kind in kinds.items() if kind]
    section = GraphSection(names, edges, misfits=[(names[0], names[1])])
    fields = {"warnings": [], "notes": [], "disclosure": discovered.disclosure}
    result = Result(method="own", variables=names, rows=1, extra_sections=(section,), **fields)
    expected = sorted((edge.source, edge.target, edge.direction or "") for edge in section.arcs)
    folder = tmp_path_factory.mktemp("graphs")
    for ending in ENDINGS:
        result.save(path := folder / f"graph{ending}")
        graph = read_graph(path)
        assert sorted(graph.edges) == expected
        assert ending == ".csv" or graph.nodes == names


ENTITIES = '<?xml version="1.0"?><!DOCTYPE graphml [<!ENTITY a "b">]><graphml>&a;</graphml>'


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("graph.png", b"", "a picture or a page cannot be read"),
        ("graph.svg", b"", "a picture or a page cannot be read"),
        ("graph.graphml", ENTITIES.encode(), "may not declare a document type"),
        ("graph.graphml", ENTITIES.encode("utf-16-le"), "not in UTF-8"),
        ("graph.graphml", b"<graphml", "no GraphML file"),
        ("graph.dot", b"digraph {\n  a -> b -> c\n}\n", "differs in line 2"),
        ("graph.dot", b"", "first or last line"),
        ("graph.json", b"{}", "not a securefed result"),
    ],
)
def test_other_files_get_a_clear_error(name, contents, message, tmp_path):
    (path := tmp_path / name).write_bytes(contents)
    with pytest.raises(sf.SecureFedError, match=f"{name}: .*{message}"):
        read_graph(path)


def test_graphml_from_networkx_is_read(tmp_path):
    nx.write_graphml(nx.DiGraph([("a", "b")]), path := tmp_path / "graph.graphml")
    assert values(effect("ab", "ab", path)) == [0.8]
