"""A stored run as a baseline: its episodes read back whole, and the checks that it is paired with another run."""
