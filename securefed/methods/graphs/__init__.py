"""Graphs as matrices, background knowledge, and the search that both causal methods use."""
