import os
import random
import tempfile

# The test workers already use every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Flower reads these when it is imported.
_FLOWER_HOME = tempfile.TemporaryDirectory()
os.environ.update(
    FLWR_HOME=_FLOWER_HOME.name,
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
)

from pathlib import Path

import pytest
from hypothesis import settings

from securefed.deploy.table_participant import _last_read
from tests.support import BACKENDS, quick

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Apply `quick_cases(count)`: a fixed sample of a test's cases stays quick, and the others run with `-m slow`."""
    cases_of = {}
    for item in items:
        if item.get_closest_marker("quick_cases") and not item.get_closest_marker("slow"):
            cases_of.setdefault(item.function, []).append(item)
    for cases in cases_of.values():
        (count,) = cases[0].get_closest_marker("quick_cases").args
        for case in random.Random(0).sample(cases, max(len(cases) - count, 0)):
            case.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _unread_tables():
    """Tests share their sites' keys, but each must get the warnings of its own tables."""
    _last_read.cache_clear()


@pytest.fixture(params=BACKENDS, scope="session")
def backend(request):
    return quick(request.param)


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets and reference answers, which is not part of the project."""
    folder = Path(os.environ.get("SECUREFED_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip("set SECUREFED_SHARED to the folder that holds data/ and oracle/")
    return folder
