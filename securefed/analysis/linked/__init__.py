"""Analyses of linked tables, where each site holds other columns of the same patients.

An analysis asks four kinds of question. The key holder helps with all but the third, and the coordinator only relays.

    matching             Which patients are at every site? And what do the rules say of each site's own columns?
    multiplication       The sites multiply their columns, and each keeps a random share of every moment.
    linked moments       Opens as many of the moments as the method needs, and the rules allow.
    linked combinations  Opens a few combinations of the other moments, such as the sums behind robust errors.

`session.py` asks these questions, and `site.py` and `dealer.py` answer them. docs/reference/linked-tables.md says what
each party learns.
"""
