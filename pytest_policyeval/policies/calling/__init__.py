"""How a policy is called, whatever its format."""
