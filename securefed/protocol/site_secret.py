"""A secret that all sites share and the coordinator lacks. One site deals it, sealed to each of them."""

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
    """Return this site's secret, sealed to each site. It is the same in every run of the study."""
    mailbox, secret = Mailbox(study, keys), hmac.digest(keys.identity, b"securefed secret" + study.hash, "sha256")
    return {site: mailbox.write(site, bytes(32), _Secret(secret)) for site in study.site_names}


def open_secret(mailbox: Mailbox, sealed: bytes, dealer: object) -> bytes:
    envelope, _ = mailbox.accept(sealed)
    if envelope.sender != dealer or dealer not in mailbox.study.site_names:
        raise InputError("the sites' shared secret is not from the site that has to deal it")
    return mailbox.open(envelope, _Secret).secret
