"""Gates that compare the policy with its baseline."""
