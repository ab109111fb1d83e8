"""The `leakage_audit` fixture, which pytest finds once securefed is installed.

pytest imports this module in every run of every project in the same environment. So it must import nothing heavy:
`securefed.audit` loads each of its names only when the fixture first uses that name.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pytest

from securefed import audit

if TYPE_CHECKING:
    from securefed import Privacy
    from securefed.backends import Backend


class LeakageAudit:
    """Runs an audit inside a test, and fails the test with the audit's report if a check does not pass."""

    @contextmanager
    def __call__(self, allow: Collection[str] = ()) -> Iterator[audit.Recording]:
        """Record the secure sums made inside the `with` block, and fail the test if they leak.

        `allow` names the checks whose failure you accept, such as `["unanimity"]`.
        """
        with audit.record() as recording:
            yield recording
        recording.audit().assert_passed(allow)

    def backend(self, backend: str | Backend, /, *, allow: Collection[str] = (), **options: Any) -> None:
        """Fail the test if the backend's messages reveal more than the total. `options` go to `audit_backend`."""
        audit.audit_backend(backend, **options).assert_passed(allow)

    def privacy(self, privacy: Privacy | None = None, /, **options: Any) -> None:
        """Fail the test if two data sets that differ in one row can be told apart better than ε allows."""
        audit.audit_privacy(privacy, **options).assert_passed()


@pytest.fixture
def leakage_audit() -> LeakageAudit:
    """Fail a test whose secure sums leak. Put the code under test inside `with leakage_audit():`."""
    return LeakageAudit()
