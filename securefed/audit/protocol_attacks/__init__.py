"""Attacks on a backend, in which parties pool the messages that they saw. `protocol_checks.py` lists them."""
