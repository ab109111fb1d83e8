"""Recovers a site's noisy input from the upload that its ledger kept, after an upgrade interrupted a private sum.

Sending that same input again costs no more of the privacy budget. The site itself dealt all the shares of its input,
so it can act as every holder and open a sum that holds its own input alone. This fails if a key holder must decrypt.
It also fails under masking once the site has replied, since the site has then deleted its own share.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from securefed.arithmetic.integers import Buffer
from securefed.backends import Backend, Job
from securefed.errors import ProtocolError
from securefed.migrations.messages import Keys, Roster, is_of_earlier_release, open_message


def recover_input(payloads: Iterable[bytes], study: Roster, keys: Keys, backend: Backend, job: Job) -> bytes | None:
    """Return the site's input, given the payloads that its ledger kept for one run. Return None if that fails."""
    upload, shares = _upload_and_shares(payloads, study, keys)
    if upload is None or backend.holders != "sites":
        return None
    site = keys.name
    (summand,), (note,), *_ = upload
    with suppress(ProtocolError):
        summed = backend.add(job, None, summand)
        replies: dict[str, Buffer] = {}
        for holder in backend.holder_names(job):
            with suppress(ProtocolError):  # this holder's share may be missing, and the others may be enough
                replies[holder] = backend.reply(job, holder, summed, {site: shares.get(holder, b"")}, b"")
        if len(replies) >= backend.replies_needed(len(job.sites)):
            return backend.finish(job, summed, {site: note}, replies).to_bytes()
    return None


def _upload_and_shares(
    payloads: Iterable[bytes], study: Roster, keys: Keys
) -> tuple[list[Any] | None, dict[str, bytes]]:
    """Return the fields of the site's upload, and the share that it dealt to each holder for the first job."""
    upload = None
    shares: dict[str, bytes] = {}
    for payload in filter(is_of_earlier_release, payloads):
        for envelope in open_message(payload, study, keys):
            if envelope.body is None:
                continue
            if envelope.kind == "upload":
                upload = envelope.body
            elif envelope.kind == "share":
                shares[envelope.recipient] = envelope.body[0][0]
            elif envelope.kind == "state" and (own_shares := _own_shares(envelope.body)):
                shares[keys.name] = own_shares[0]
    return upload, shares


def _own_shares(state: list[Any]) -> list[bytes]:
    """Return the shares that a saved site kept for itself."""
    runs = state[0]
    if not isinstance(runs, dict):  # a stored part of a long answer is also a "state", but starts with a list
        return []
    shares = []
    for _asked, _replied, _cohort, own_shares, *_ in runs.values():
        shares += own_shares
    return shares
