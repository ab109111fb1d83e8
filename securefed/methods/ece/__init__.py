"""FedECE: causal effects from sums over the sites.

`estimate.py` has the steps. A plan says what to adjust for (`planning.py`). It comes from a stated set, a stated graph
(`stated_graph.py`) or a learned graph (`learning/`). `fitting/` fits the plan's models, and `tabulating.py` turns the
fits into the result's rows.
"""
