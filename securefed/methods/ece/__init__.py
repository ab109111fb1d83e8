"""FedECE: causal effects in a linear model, from summed votes and estimates or from a summed covariance."""
