"""What the methods for linear models share: a summed covariance, and linear combinations of columns."""
