"""For real federations, in which each party runs on its own machine with its own keys."""

from securefed.deploy.joining import check, participant
from securefed.deploy.ledger import Ledger
from securefed.deploy.party import Participant
from securefed.deploy.resumable import ResumableConnection
from securefed.deploy.serving import serve_folder
from securefed.deploy.studies import causal_study
from securefed.federation.data import Data
from securefed.transports.folder import FolderTransport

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
