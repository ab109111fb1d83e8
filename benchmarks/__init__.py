"""The benchmarks. This file makes them a regular package, so that another one of the same name cannot hide them."""
