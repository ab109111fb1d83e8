"""Converts the studies, ledgers, saved states and messages that earlier releases stored.

Only this package knows the earlier formats. The rest of securefed works with the present formats alone.
"""

from securefed.migrations.messages import StoredEnvelope, open_message

__all__ = ["StoredEnvelope", "open_message"]
