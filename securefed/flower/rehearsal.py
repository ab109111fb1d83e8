"""Lets an app run under Flower's simulation engine, whose nodes have no files, and so no key and no study.

The server and every node derive the same study, and all parties' keys, from the number of nodes. The secure sum then
runs as it does in a deployment. But anyone can derive those keys, so a rehearsal protects nothing.
"""

import hashlib
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from flwr.app import ConfigRecord, Context
from flwr.serverapp import Grid

from securefed.aggregator.in_process import COORDINATOR
from securefed.crypto.sealing import SecretIdentity
from securefed.errors import StudyError
from securefed.flower.call_stack import callers_in
from securefed.protocol.data import Source
from securefed.protocol.history import Charge
from securefed.protocol.keys import PrivateKeys, PublicKeys
from securefed.protocol.question import Question
from securefed.protocol.site import Site
from securefed.tables.study import Study

SETTINGS = "securefed.rehearsal"
"""The name of the record from which a node derives the study. It is in every message of a rehearsal."""
NOTICE = (
    "this is only a rehearsal: the nodes are simulated and anyone can derive their keys, so nothing is protected. "
    "To deploy, give the strategy a study and the coordinator's keys"
)
LEAST_SITES = 3

_SAVED_SITE = "securefed.site"  # a key in the node's state, which Flower keeps between messages
_ENGINE_MODULES = ("flwr.simulation.", "flwr.server.superlink.fleet.vce.")
_PAUSE_SECONDS = 0.5


def derived_keys(name: str) -> PrivateKeys:
    """Return a party's keys for a rehearsal. Even their private half is no secret."""
    secret = hashlib.sha512(f"securefed rehearsal {name}".encode()).digest()
    return PrivateKeys(PublicKeys(name, SecretIdentity(secret).public), secret)


@lru_cache(maxsize=2)
def study_for(sites: int, min_sites: int) -> Study:
    """Return the study that `securefed study --models` would write for the simulated nodes, but with no budget."""
    roster = [derived_keys(_site_name(partition)).public for partition in range(sites)]
    coordinator = derived_keys(COORDINATOR).public
    return Study(roster, coordinator, backend="secagg", models=True, min_sites=min_sites, max_sums=None)


def _site_name(partition: int) -> str:
    return f"partition {partition}"


# At the server


def count_nodes(grid: Grid, timeout: float) -> int:
    """Return the number of simulated nodes. The engine registers them all at once, soon after the server starts."""
    deadline = time.monotonic() + timeout
    earlier = None
    while True:
        count = len(list(grid.get_node_ids()))
        if count == earlier and (count > 0 or time.monotonic() >= deadline):
            break
        earlier = count
        time.sleep(_PAUSE_SECONDS)
    if count < LEAST_SITES:
        raise StudyError(
            f"the strategy has no study, so it rehearses, which takes at least {LEAST_SITES} simulated nodes and not "
            f"{count}; simulate more nodes or, for real nodes, give the strategy a study and the coordinator's keys"
        )
    return count


def settings_of(study: Study) -> ConfigRecord:
    return ConfigRecord({"sites": len(study.sites), "min_sites": study.min_sites})


# At a node


def is_simulated(context: Context) -> bool:
    """Say whether the simulation engine is calling this node.

    A real node is often given a `partition-id` too. If it rehearsed, the server could read its update. So what decides
    is who called the node, which no message or config can change.
    """
    return "partition-id" in context.node_config and bool(callers_in(*_ENGINE_MODULES))


def keys_of_node(context: Context) -> PrivateKeys:
    return derived_keys(_site_name(int(context.node_config["partition-id"])))


def study_in(settings: Mapping[str, Any]) -> Study:
    return study_for(settings["sites"], settings["min_sites"])


class SimulatedSite(Site):
    """A site that keeps its state in Flower's context in place of a ledger. `confirm` is called before an upload."""

    def __init__(
        self, study: Study, keys: PrivateKeys, context: Context, data: Source, confirm: Callable[[str], bool]
    ) -> None:
        saved = context.state.config_records.get(_SAVED_SITE, ConfigRecord()).get("state")
        super().__init__(study, keys, state=saved if isinstance(saved, bytes) else None)
        self._context = context
        self._data = data
        self._confirm_upload = confirm

    def respond(self, message: bytes) -> bytes:
        answer = self.receive(message)
        self._context.state[_SAVED_SITE] = ConfigRecord({"state": self.save()})
        return answer

    def _source(self, question: Question) -> Source:
        return self._data

    def _before_release(self, question: Question, charge: Charge) -> None:
        self._confirm_upload(question.statistic)
