"""The methods under differential privacy. Each takes one noisy sum, and its inference allows for the noise."""
