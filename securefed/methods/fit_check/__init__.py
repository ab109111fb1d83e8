"""The fit check of a learned graph.

In a linear causal model, the variables' residuals on their causes are independent of each other. Least squares makes
them uncorrelated whatever the graph is, so the check looks at nonlinear functions of them, which it calls features.
"""
