"""The `leakage_audit` fixture, which pytest finds once securefed is installed."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from securefed.audit import Recording, audit_backend, record
from securefed.backends import Backend
from securefed.privacy.guarantee import Privacy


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

    def privacy(self, privacy: Privacy | None = None, /, **options: Any) -> None:
        """Fail the test if neighbouring data sets can be told apart better than ε allows."""
        from securefed.audit import audit_privacy

        audit_privacy(privacy, **options).assert_passed()


@pytest.fixture
def leakage_audit() -> LeakageAudit:
    return LeakageAudit()
