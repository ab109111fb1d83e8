"""Names from `protocol/` that `securefed.deploy` also offers. Its list of exports can name only its own modules."""

from securefed.protocol.data import Data
from securefed.protocol.transports.bucket import Bucket
from securefed.protocol.transports.folder import FolderTransport

__all__ = ["Bucket", "Data", "FolderTransport"]
