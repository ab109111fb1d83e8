"""The coordinator: the party that asks for sums, relays messages and receives the totals.

coordinator.py   the public class, which takes one sum at a time through its stages
stages.py        what each stage sends, accepts and requires
schedules.py     the order in which the parts of a long vector go through the stages
state.py         what the coordinator remembers between two messages
"""

from securefed.protocol.coordinator.coordinator import Coordinator
from securefed.protocol.coordinator.schedules import PART_BYTES

__all__ = ["PART_BYTES", "Coordinator"]
