"""Reads a site's noisy input back out of the upload that its ledger kept when an upgrade interrupted a private sum.

Given again, it costs no more of the privacy budget. The site dealt every share, so it can finish the sum of itself
alone. It cannot decrypt for a key holder, and under masking it forgets its own share once it has replied.
"""

from collections.abc import Iterable
from contextlib import suppress

from securefed.arithmetic.integers import Buffer
from securefed.backends import Backend, Job
from securefed.errors import ProtocolError
from securefed.migrations.messages import Keys, Roster, is_of_earlier_release, open_message


def input_of(payloads: Iterable[bytes], study: Roster, keys: Keys, backend: Backend, job: Job) -> bytes | None:
    """Take what the ledger kept of one run. Return None if the input cannot be read from that."""
    site, upload, shares = keys.name, None, dict[str, bytes]()
    for payload in filter(is_of_earlier_release, payloads):
        for kind, _, recipient, _, body in open_message(payload, study, keys):
            if body is not None and kind == "upload":
                upload = body
            elif body is not None and kind == "share":
                shares[recipient] = body[0][0]
            elif body is not None and kind == "state" and (own_shares := _own_shares(body[0])):
                shares[site] = own_shares[0]
    if upload is None or backend.holders != "sites":
        return None
    (summand,), (note,), *_ = upload
    with suppress(ProtocolError):
        summed, replies = backend.add(job, None, summand), dict[str, Buffer]()
        for holder in backend.holder_names(job):
            with suppress(ProtocolError):
                replies[holder] = backend.reply(job, holder, summed, {site: shares.get(holder, b"")}, b"")
        if len(replies) >= backend.replies_needed(len(job.sites)):
            return backend.finish(job, summed, {site: note}, replies).to_bytes()
    return None


def _own_shares(first_field: object) -> list[bytes]:
    """A party's state starts with its runs. The other kind of state, a part of a long answer, starts with a list."""
    runs = first_field.values() if isinstance(first_field, dict) else ()
    return [share for _, _, _, own_shares, *_ in runs for share in own_shares]
