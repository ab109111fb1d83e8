import pytest


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    pytest.importorskip("flwr")
    for pause in ("strategy._PAUSE_SECONDS", "training_transport.POLL_SECONDS", "transport.POLL_SECONDS"):
        monkeypatch.setattr(f"securefed.flower.{pause}", 0.01)
