"""FedISHC: the causal graph of a linear non-Gaussian model, from summed cumulants."""
