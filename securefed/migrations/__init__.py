"""Converts the studies and ledgers that earlier releases stored. It works on plain data, and knows no party."""
