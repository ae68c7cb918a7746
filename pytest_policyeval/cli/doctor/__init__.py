"""`policyeval doctor` says what this machine has, and tries its GPU."""
