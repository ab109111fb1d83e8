"""Opens saved results."""

from securefed.errors import InputError
from securefed.files import PathLike, concerning, read_bytes
from securefed.methods.describe.result import StoredBaseline
from securefed.methods.ece.result import StoredEffects
from securefed.methods.ishc.result import StoredDiscovery
from securefed.methods.survival.result import StoredSurvival
from securefed.protocol.documents import read_document
from securefed.results.result import FORMAT_VERSION, Result, StoredResult

_KINDS = StoredResult | StoredDiscovery | StoredEffects | StoredBaseline | StoredSurvival


def load_result(path: PathLike) -> Result:
    """Open a JSON file that `save`, `--out` or `--json` wrote, as the kind of result that it was."""
    with concerning(path):
        stored: StoredResult = read_document("result", FORMAT_VERSION, read_bytes(path), _KINDS)  # type: ignore[arg-type]
        try:
            return stored.to_result()
        except ValueError as error:
            raise InputError(f"the result file is damaged: {error}") from None
