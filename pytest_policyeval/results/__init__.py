"""Rates, comparisons, summaries and notices: the numbers that gates and reports read."""
