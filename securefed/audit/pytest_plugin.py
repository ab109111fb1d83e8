"""The `leakage_audit` fixture, which pytest finds once securefed is installed."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from securefed.audit import Recording, audit_backend, record
from securefed.backends import Backend


class LeakageAudit:
    @contextmanager
    def __call__(self, allow: Collection[str] = ()) -> Iterator[Recording]:
        """Fail the test if the sums made inside the block leak. `allow` names checks that may fail."""
        with record() as recording:
            yield recording
        recording.audit().assert_passed(allow)

    def backend(self, backend: str | Backend, /, *, allow: Collection[str] = (), **options: Any) -> None:
        """Fail the test if the backend fails a protocol check."""
        audit_backend(backend, **options).assert_passed(allow)


@pytest.fixture
def leakage_audit() -> LeakageAudit:
    return LeakageAudit()
