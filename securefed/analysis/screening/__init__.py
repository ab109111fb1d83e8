"""The small sums that open every analysis, and on which the disclosure rules rest."""
