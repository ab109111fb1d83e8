"""For real federations, in which each party runs on its own machine with its own keys."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from securefed.deploy.ledger import Ledger
from securefed.deploy.party import Participant
from securefed.deploy.resumable import ResumableConnection
from securefed.deploy.serving import serve_folder
from securefed.protocol.data import Data
from securefed.protocol.transports.folder import FolderTransport

if TYPE_CHECKING:
    from securefed.deploy.studies import causal_study
    from securefed.deploy.table_participant import check, participant

# These need pandas and SciPy, for which a node that trains would otherwise wait at every message.
_FOR_TABLES = {"check": "table_participant", "participant": "table_participant", "causal_study": "studies"}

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


def __getattr__(name: str) -> Any:
    if name not in _FOR_TABLES:
        raise AttributeError(f"module 'securefed.deploy' has no attribute {name!r}")
    return getattr(import_module(f"securefed.deploy.{_FOR_TABLES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
