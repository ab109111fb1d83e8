"""A secret that all sites share and the coordinator does not know.

One site, the giver, seals the secret to each site, and the coordinator relays the sealed copies. The sites use it to
check totals (see `evidence.py`) and, in training on Flower, to scale their counts of examples.
"""

import hmac

from securefed.errors import InputError
from securefed.protocol.envelopes import Body, Kind
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.study import BaseStudy


class _Secret(Body):
    kind = Kind.SECRET
    secret: bytes


def deal(study: BaseStudy, keys: PrivateKeys) -> dict[str, bytes]:
    """Return the giver's secret, sealed to each site by name. The secret is the same in every run of the study."""
    mailbox = Mailbox(study, keys)
    secret = hmac.digest(keys.identity, b"securefed secret" + study.hash, "sha256")
    return {site: mailbox.write(site, bytes(32), _Secret(secret)) for site in study.site_names}


def open_secret(mailbox: Mailbox, sealed: bytes, giver: object) -> bytes:
    """Return the secret, or raise unless it was sealed by `giver` and that party is a site of the study."""
    envelope, _ = mailbox.accept(sealed)
    if envelope.sender != giver or giver not in mailbox.study.site_names:
        raise InputError(
            "the sites' shared secret, as the coordinator relayed it, was not sealed by the site that deals it"
        )
    return mailbox.open(envelope, _Secret).secret
