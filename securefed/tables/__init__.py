"""Reads a site's table as people save it, and hands its rows to the statistics.

A table passes through these forms. `reader.py` and `sites.py` drive the steps, with the options in `reading.py`.

    Grid          the cells as the file stores them       formats/
    RawTable      named columns, and only patients' rows  cells/raw, patients, summaries
    SiteColumns   each column as numbers or as words      cells/, identifiers, patient_column
    Table         one matrix of numbers, with a schema    kinds, scales, table
    Rows          the rows that one question uses         rows, grouping, coverage, noise

A study with differential privacy must not let one row affect how another is read, and so uses `private_reader.py`.

Errors and warnings from this package may quote a cell. They are shown only at the site, and never sent.
"""
