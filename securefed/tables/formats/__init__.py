"""Cuts a file of any format into a `Grid` of cells, within the limits. Start at `opening.py`."""
