"""Linear, logistic, Poisson and Cox models and AIPW, fitted from sums as if the rows were stacked."""
