"""One secure sum: the study, the messages and the three kinds of party, written once for all backends.

The coordinator asks a question. Each site uploads its input, protected by the backend. The holders, who have shares or
the decryption key, then reply, and the coordinator gets the total. No party here does any input or output: each takes
bytes and returns bytes, and a transport moves them. To follow a sum, read `messages.py`, `coordinator/stages.py`,
`site.py` and `holder.py`, in that order.

This package adds arrays, and has no logic for tables. The layers above add that logic through the hooks of
`BaseStudy`, subclasses of `Policy` and `History`, and the `Source` from which a site answers. Four stored records do
keep fields for tables, because stored formats must not change. Only the layers above give these fields a meaning:

    StudyFile    rules, columns, schema, privacy.rows_per_patient
    Charge       columns, table_cohort, exact_numbers
    Release      columns
    Disclosure   rules
"""
