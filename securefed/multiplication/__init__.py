"""Multiplies columns that different sites hold, so that no party sees another's values.

A secure sum can only add what each site computes by itself. If the hospital has each patient's dose and the lab has
their cholesterol, no site can compute dose × cholesterol. This package does that by Beaver's method (1991), with a
dealer who prepares random masks. It ends with each site holding a random *share*, and the secure sum adds the shares.

    ring.py           exact integers, held as their remainders modulo a few primes
    masks.py          the random masks, which a site and the dealer expand from the same seed
    inner_products.py the multiplication itself
    combinations.py   opens a few combinations of the shares, whose weights the sites do not see

All parties must follow the protocol, and the dealer together with any one site can unmask every value. The parties
take and return bytes, which the caller must seal. protocols/multiplication/README.md is the specification.
"""
