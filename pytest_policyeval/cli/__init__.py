"""The policyeval command."""
