from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/histogram"


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """Make an entry point visible as installing a package does."""

    def install_statistic(name, target):
        folder = tmp_path_factory.mktemp("site-packages")
        (info := folder / f"{folder.name.replace('-', '_')}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {folder.name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[securefed.statistics]\n{name} = {target}\n")
        monkeypatch.syspath_prepend(folder)

    return install_statistic


@pytest.fixture
def histogram(install, monkeypatch):
    """The example's class, installed."""
    monkeypatch.syspath_prepend(EXAMPLE)
    install("histogram", "securefed_histogram:Histogram")
    from securefed_histogram import Histogram

    return Histogram
