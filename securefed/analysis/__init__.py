"""What every analysis of tables needs, whatever its method.

A `Statistic` says what a site computes from its rows. At the coordinator, a `Session` screens the data and asks for the
statistics' totals, and an `Analysis` collects the remarks for the result. At a site, a `SiteTable` picks the rows,
applies the disclosure rules and computes the statistic.
"""
