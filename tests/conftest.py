import os

# The test workers already use every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import BACKENDS, quick

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
