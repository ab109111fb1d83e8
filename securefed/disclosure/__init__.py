"""Limits what the totals of tables show about single people and sites.

A secure sum hides each site's input, but the total itself can give a person away. There are two defences.

Blurring gives each row a secret weight near 1, so that the difference of two totals is mostly noise. Start with
`blurring.py`. `exact_numbers.py` and `isolated_people.py` decide which few numbers may go without the weights.

Disclosure rules refuse the sums that weights cannot protect. Each rule has its own file, which describes the attack,
the check and its limits. `rule.py` says what a rule must provide, and `rules.py` lists the rules.

Neither defence is differential privacy, and neither is a guarantee.
"""
