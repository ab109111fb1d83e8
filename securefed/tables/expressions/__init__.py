"""Terms such as `log(crp)`, and filters such as `age >= 18`: from their text to typed values, and on to a table's rows.

The coordinator writes the text, and every site reads it. So no text is ever evaluated. It is parsed into the few
classes of `filters.py` and `derived.py`, and anything else is refused.
"""
