import pytest

from tests.tables.support import read


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("reader") / "site.csv"

    def write_and_read(text, saved_as="utf-8", **options):
        path.write_bytes(text if isinstance(text, bytes) else text.encode(saved_as))
        return read(path, **options)

    return write_and_read
