"""Differential privacy: the guarantee, its accounting, and each site's share of the noise. See protocols/privacy."""
