"""The connection of an analysis in one process, which also knows what was guessed in reading the tables."""

from securefed.aggregator.in_process import InProcessConnection


class TableConnection(InProcessConnection):
    found_levels: frozenset[str] = frozenset()
    """The columns whose levels nobody declared. They were found in the data, so their order may mean nothing."""
