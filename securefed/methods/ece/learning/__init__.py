"""Learns the class of graphs that the data allow, and how far it can be relied on."""
