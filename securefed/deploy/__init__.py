"""For real federations, in which each party runs on its own machine with its own keys."""

from securefed.deploy.sites import check, participant
from securefed.deploy.studies import causal_study
from securefed.federation.ledger import Ledger
from securefed.federation.participant import Data, Participant
from securefed.federation.resumable import ResumableConnection
from securefed.transports.folder import FolderTransport, serve_folder

__all__ = [
    "Data",
    "FolderTransport",
    "Ledger",
    "Participant",
    "ResumableConnection",
    "causal_study",
    "check",
    "participant",
    "serve_folder",
]
