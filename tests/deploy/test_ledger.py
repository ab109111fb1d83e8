"""The ledger's cost, and what a crash or a lost file does to it."""

import shutil

import numpy as np
import pytest

import securefed as sf
from securefed import deploy
from securefed.deploy.ledger import journal, payloads
from tests.support import Calls, Deployment, connect, findings, undisturbed, with_data

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def test_each_sum_writes_as_much_as_the_first_and_the_ledger_holds_no_payload(tmp_path, monkeypatch):
    federation, written, generator = Deployment(tmp_path, values=True), [], np.random.default_rng(0)
    write, extend = payloads.write_atomically, journal.Journal._extend
    monkeypatch.setattr(payloads, "write_atomically", lambda *a, **k: (written.append(len(a[1])), write(*a, **k)))
    monkeypatch.setattr(journal.Journal, "_extend", lambda *a: (written.append(len(a[2])), extend(*a)))
    monkeypatch.setattr(journal.Journal, "read", None)  # nor is the file read again
    connection = connect(federation, Calls(with_data(federation, lambda _: deploy.Data(values=generator.random(5000)))))
    costs = []
    for _ in range(16):
        written.clear()
        connection.sum(np.zeros(5000))
        costs.append(sum(written))
    assert max(costs) < 1.01 * costs[0]
    assert max(federation.file(name, "ledger").stat().st_size for name in ["a", "hub"]) < 16 * 3000
    assert len(list((tmp_path / "a/a.ledger.payloads").iterdir())) == 2


def test_bytes_that_a_crash_left_at_the_end_are_ignored(tmp_path):
    federation = Deployment(tmp_path)
    federation.step()
    with federation.file("a", "ledger").open("ab") as file:
        file.write(b"\0\0\1\0half a record" * 500)
    assert findings(federation.run()) == undisturbed(federation)
    assert b"half a record" not in federation.file("a", "ledger").read_bytes()


@pytest.mark.parametrize("party", ["a", "hub"])
@pytest.mark.parametrize("fault", ["lost", "altered"])
def test_a_lost_payload_costs_a_restart_and_never_a_wrong_total(tmp_path, party, fault):
    federation, folder = Deployment(tmp_path, "masking"), tmp_path / f"{party}/{party}.ledger.payloads"
    for _ in range(3):
        federation.step()
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[::-1])
    if fault == "lost":
        shutil.rmtree(folder)
    with pytest.raises(sf.ProtocolError, match="--restart"):
        federation.run()
    federation.connection().conclude()
    result = federation.run()
    assert findings(result) == undisturbed(federation)
    assert result.disclosure.budget.spent == federation.ledger("a").read().budget.spent == 3
