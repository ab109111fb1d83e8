"""No output takes the place of a key, a ledger, a study or a table."""

import shutil

import pytest

import securefed as sf
from securefed.analysis.screening.needs import Needs
from tests.released.support import run_command
from tests.support import Deployment, from_edges

ENDINGS = [".json", ".csv", ".html", ".graphml", ".dot", ".png", ".svg"]


@pytest.fixture(scope="module")
def results():
    tables = from_edges("xy yz", 300, noise="exponential")
    with sf.open_session(tables, []) as session:
        session.session.screen(Needs([]))
        own = session.result("own", sf.TableSection(["größe", "count"], [[1, 2]]))
    effects = [sf.fed_ece(tables, "y", "z", adjustment_set=names) for names in (["x"], [])]
    return [sf.fed_ishc(tables), *effects, sf.fed_describe(tables), own]


@pytest.fixture
def precious(tmp_path):
    federation = Deployment(tmp_path)
    federation.keys["a"].public.save(federation.file("a", "pub"))
    return [federation.file("a", ending) for ending in ("key", "pub", "ledger", "json", "csv")]


@pytest.mark.parametrize("ending", ENDINGS)
def test_save_replaces_none_of_them_whatever_their_names(results, precious, tmp_path, ending):
    for path in precious:
        copy = shutil.copy(path, tmp_path / f"output{ending}")
        with pytest.raises(sf.InputError, match="never overwritten"):
            results[0].save(copy)
        with pytest.raises(sf.InputError, match="never overwritten"):
            sf.save_report(results[0], path)
        assert copy.read_bytes() == path.read_bytes() != b""


def test_the_commands_refuse_before_they_ask_the_sites(precious, tmp_path):
    hub = [
        "--study",
        f"{tmp_path}/hub/hub.json",
        "--key",
        f"{tmp_path}/hub/hub.key",
        "--folder",
        f"{tmp_path}/exchange",
    ]
    before = [path.read_bytes() for path in precious]
    for path in precious:
        for flag in ("--report", "--out"):
            assert run_command("discover", *hub, "--once", flag, str(path))[0] == 2
    assert [path.read_bytes() for path in precious] == before
    assert not list((tmp_path / "exchange").iterdir())


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_earlier_output_is_replaced(results, tmp_path, ending):
    path = tmp_path / f"output{ending}"
    for result in results if ending in (".json", ".csv", ".html") else results[:2]:
        result.save(path)
        result.save(path)
    result.save(fresh := tmp_path / f"fresh{ending}")
    assert path.stat().st_size == fresh.stat().st_size
