"""The table that `policyeval report` makes of many runs."""
