# The public names of `securefed.deploy`. Type checkers read this file, and so does __init__.py when it runs.
# Only relative imports work here.

from .ledger import Ledger as Ledger
from .party import Participant as Participant
from .reexported import Bucket as Bucket
from .reexported import Data as Data
from .reexported import FolderTransport as FolderTransport
from .resumable import ResumableConnection as ResumableConnection
from .serving import serve_folder as serve_folder
from .studies import causal_study as causal_study
from .table_participant import check as check
from .table_participant import participant as participant
