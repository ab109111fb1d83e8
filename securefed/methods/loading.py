"""Opens saved results."""

from securefed.files import PathLike
from securefed.methods.describe.result import StoredBaseline
from securefed.methods.ece.result import StoredEffects
from securefed.methods.ishc.result import StoredDiscovery
from securefed.methods.survival.result import StoredSurvival
from securefed.results.result import Result, StoredResult, load_as

_KINDS = StoredResult | StoredDiscovery | StoredEffects | StoredBaseline | StoredSurvival


def load_result(path: PathLike) -> Result:
    """Open a JSON file that `save`, `--out` or `--json` wrote, as the kind of result that it was."""
    return load_as(path, _KINDS)
