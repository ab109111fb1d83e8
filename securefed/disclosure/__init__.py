"""What the totals of tables may show: the blurring, and one file for each rule. `rules.py` lists the rules."""
