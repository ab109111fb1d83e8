"""Studies, messages and the three kinds of party, written once for all backends."""
