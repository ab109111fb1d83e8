"""The attacks behind `linked_checks.py`, on the messages of an analysis of linked tables."""
