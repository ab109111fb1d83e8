import numpy as np
import pytest


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    """Draw the same noise in each run, so that no test fails by chance."""
    generator = np.random.default_rng(0)
    for module in ("protocol.answer", "methods.noisy.statistic"):
        monkeypatch.setattr(f"securefed.{module}.new_seed", lambda: generator.bytes(32))
