import base64
import csv
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import combinations
from xml.etree import ElementTree

import networkx as nx
import pytest
from matplotlib.image import imread

import securefed as sf
from securefed.results.arrangement import arrange
from securefed.results.sections import Edge
from tests.support import from_edges, simulated

NAMES = ["<b>x</b>", "=1+1", 'a"b\\', "$x^$ &lt; größe"]


@pytest.fixture(scope="module")
def tables():
    return [table.set_axis(NAMES, axis=1) for table in from_edges("ab bc cd", noise="exponential")]


@pytest.fixture(scope="module", params=["discovery", "effects"])
def result(request, tables):
    return sf.fed_ishc(tables) if request.param == "discovery" else sf.fed_ece(tables, NAMES, NAMES, estimator="global")


def saved(result, path):
    result.save(path)
    return path


def svg_texts(data):
    return {text.text for text in ElementTree.fromstring(data).findall(".//{*}text")}


def test_json_loads_again_whole(result, tmp_path):
    loaded = sf.load_result(saved(result, tmp_path / "result.json"))
    assert (type(loaded), loaded.to_dict(), loaded.disclosure) == (type(result), result.to_dict(), result.disclosure)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"version": 2', '"version": 3', "version 3"), ('"method"', '"way"', "damaged"), ("{", "", "damaged")],
)
def test_damaged_results_are_refused(result, tmp_path, old, new, message):
    path = saved(result, tmp_path / "result.json")
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(sf.SecureFedError, match=f"result.json: .*{message}"):
        sf.load_result(path)


def test_the_edge_list_holds_no_formula_and_is_read_back(result, tables, tmp_path):
    path = saved(result, tmp_path / "edges.csv")
    rows = list(csv.reader(io.StringIO(path.read_text("utf-8-sig"))))
    assert {row[0] for row in rows} >= {"from", "'=1+1"}
    assert not any(cell.startswith("=") for row in rows for cell in row)
    again = sf.fed_ece(tables, NAMES[0], NAMES[1], graph=path)
    assert set(again.to_networkx().edges) == set(result.to_networkx().edges)


def test_graphml_and_pictures_keep_the_names(result, tmp_path):
    assert set(nx.read_graphml(saved(result, tmp_path / "g.graphml")).edges) == set(result.to_networkx().edges)
    assert svg_texts(saved(result, tmp_path / "g.svg").read_bytes()) == set(NAMES)
    assert imread(saved(result, tmp_path / "g.png")).std() > 0


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_shows_the_names(result, tmp_path):
    drawn = subprocess.run(["dot", "-Tsvg", saved(result, tmp_path / "g.dot")], capture_output=True, check=True)
    assert svg_texts(drawn.stdout) >= set(NAMES)


def test_the_page_is_self_contained_and_keeps_the_names(result, tmp_path):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(saved(result, tmp_path / "report.html").read_text("utf-8"))
    text, links = (
        "".join(texts),
        [value for _, found in tags for name, value in found.items() if name in ("src", "href")],
    )
    assert not {"b", "script"} & {tag for tag, _ in tags}
    assert all(expected in text for expected in [*NAMES, result.disclosure.study_hash, "any 2 of the 3 sites"])
    assert all(link.startswith("data:") for link in links)
    assert svg_texts(base64.b64decode(links[-1].partition(",")[2])) == set(NAMES)
    assert re.search("<img.*<table>", result._repr_html_(), re.DOTALL)


def test_a_dense_graph_is_drawn_as_a_matrix(tmp_path):
    found = sf.fed_ishc(simulated(size=20, density=1, rows=1000)[1], "plaintext")
    assert svg_texts(saved(found, tmp_path / "g.svg").read_bytes()) == {*found.variables, "cause", "effect"}


def test_a_failed_write_leaves_the_old_file(result, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "result.json").write_text(old := '{"format": "securefed result"}')
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(sf.InputError, match="No space left"):
        result.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [old]


@pytest.mark.parametrize("seed", range(5))
def test_boxes_never_overlap_and_causes_stand_above_effects(seed):
    model = simulated(seed, 50, 0.05)[0]
    places = arrange(dict.fromkeys(model.variables, 60), [Edge(*edge) for edge in sorted(model.edges)]).nodes
    assert all(places[cause][1] < places[effect][1] for cause, effect in model.edges)
    assert all(abs(a[0] - b[0]) >= 60 or abs(a[1] - b[1]) >= 20 for a, b in combinations(places.values(), 2))


def test_distinct_names_stay_distinct_and_as_written(tables, tmp_path):
    names = ["a\nb", "a\\nb", "dose\u3000mg", "می\u200cرود"]
    found = sf.fed_ishc([table.set_axis(names, axis=1) for table in tables])
    assert list(nx.read_graphml(saved(found, tmp_path / "graph.graphml"))) == ["a\\nb (2)", *names[1:]]
    assert svg_texts(saved(found, tmp_path / "graph.svg").read_bytes()) == {"a\\nb (2)", "a\\nb", "dose mg", names[3]}
    long = sf.fed_ishc([table.add_prefix("x" * 20).add_suffix("y" * 20) for table in tables])
    assert len(svg_texts(saved(long, tmp_path / "long.svg").read_bytes())) == 4


def test_a_picture_says_when_its_font_lacks_a_name(tables, tmp_path):
    found = sf.fed_ishc([table.set_axis(["年龄", "dose", "bp", "größe"], axis=1) for table in tables])
    with pytest.warns(sf.SecureFedWarning, match="font lacks characters of '年龄', which"):
        found.save(tmp_path / "graph.png")
    found.save(tmp_path / "graph.svg")
