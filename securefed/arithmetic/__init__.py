"""Turns real numbers into exact integers and back, in whatever structure of arrays the caller uses."""
