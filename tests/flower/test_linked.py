import pytest

import securefed as sf
from securefed import deploy
from tests.linked.support import POOLED, Linked, joined, linked_model
from tests.support import EXACT

pytest.importorskip("flwr")

from benchmarks.flower_grid import Grid
from securefed.flower import FlowerTransport
from securefed.flower.records import answer


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_linked_tables_give_the_pooled_graph_over_flower(tmp_path):
    tables = linked_model(size=3, sites=2, rows=500)
    study = Linked(tmp_path, tables, rules=EXACT)

    def node(message, context):
        name = context.node_config["name"]
        return answer(message, name, lambda: study.party(name))

    transport = FlowerTransport(Grid(node, [{"name": name} for name in [*tables, "dealer"]]), study.study, timeout=60)
    found = sf.fed_ishc(deploy.ResumableConnection(study.study, study.keys["hub"], transport, study.ledger("hub")))
    pooled = sf.fed_ishc([joined(tables)], method="tensor", **POOLED)
    assert set(found.to_networkx().edges) == set(pooled.to_networkx().edges) != set()
