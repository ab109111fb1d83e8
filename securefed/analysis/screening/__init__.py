"""The small sums that open every analysis without differential privacy.

They count the patients, give the disclosure rules what they need, and find each column's scale. `steps.py` runs them at
the coordinator, and `claims.py` is how a site checks what the coordinator concluded from them.
"""
