"""FedISHC: the causal graph of a linear model with non-Gaussian noise, from summed cumulants.

A source is a variable that no other variable causes. Every method here finds a source, regresses it out of the other
variables, and repeats. That gives a causal order, and regression along the order gives the edges. `discover.py` is the
entry point, and `exact.py` and `private.py` have the steps without and with differential privacy.
"""
