"""The test that `policyeval init --env` writes for an environment of each library."""
