"""Turns real numbers into exact integers and back, keeping whatever structure of arrays the caller uses."""
